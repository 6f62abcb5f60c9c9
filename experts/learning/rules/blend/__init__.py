"""Best blends: weighted means with the least squared error."""
