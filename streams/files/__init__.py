"""The one reader of CSV, Parquet and JSON Lines, for `replay`, `feed` and `init`."""
