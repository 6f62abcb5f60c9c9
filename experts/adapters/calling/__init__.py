"""Calls models within time limits, off the event loop."""
