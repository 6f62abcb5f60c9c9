"""What a worker shows over HTTP: metrics, health and the live page."""
