"""Plots and HTML, shared by replay's report and the worker's live page."""
