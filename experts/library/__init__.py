"""The learner in a user's own process. Start at `ensemble.py`."""
