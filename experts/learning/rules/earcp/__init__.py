"""EARCP as published and as corrected, in parts that compose, and Hedge, its published baseline."""
