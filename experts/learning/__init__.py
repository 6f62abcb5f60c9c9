"""Turning outcomes into weights."""
