"""What the internal topics hold, a module for each."""
