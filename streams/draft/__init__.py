"""Drafting a config, for `reweigh init`."""
