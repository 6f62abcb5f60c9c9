"""The learner in a user's own process."""
