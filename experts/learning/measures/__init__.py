"""How well the ensemble and its experts are doing, whatever the rule."""
