"""Running the core over a file, and judging the result."""
