"""The learner as a fold over the `outcomes` topic."""
