"""Decisions: bands of the prediction, set by a threshold or held at a rate."""
