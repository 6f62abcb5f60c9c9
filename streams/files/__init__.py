"""The one reader of CSV, xlsx, Parquet and JSON Lines, for `replay`, `feed` and `init`."""
