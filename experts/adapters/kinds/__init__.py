"""The kinds of expert: one file each, with its settings and how it is loaded. See `registry.py`."""
