"""The default rule, `auto`: regressions on the experts' answers, stacked on the blend. Start at `rule.py`."""
