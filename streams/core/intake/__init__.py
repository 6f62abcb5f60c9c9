"""Intake's decisions: which records are usable, and which ledger partition each goes to."""
