"""Asking experts for their answers. Start at `panel.py`; to add a kind of expert, at `kinds/registry.py`."""
