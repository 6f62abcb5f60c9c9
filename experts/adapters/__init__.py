"""Asking models for their answers."""
