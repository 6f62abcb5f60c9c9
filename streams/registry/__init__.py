"""The schema registry: its API, and the schemas that a worker has fetched from it."""
