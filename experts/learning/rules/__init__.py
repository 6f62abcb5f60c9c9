"""The rules: ways of turning outcomes into a predictor. `registry.py` lists them."""
