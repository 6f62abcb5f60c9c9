"""The ledger's decisions: what is predicted, joined and expired. Start at `ledger.py`."""
