"""Runs the models of each library. These modules import numpy, so a kind imports its own only when it loads."""
