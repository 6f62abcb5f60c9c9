"""`field = "scores.rules"`"""

from reweigh.experts.adapters.settings import ExpertSettings, Name


class FieldSettings(ExpertSettings):
    """The event already holds the answer."""

    field: Name
    """The field that holds it. A nested one is written `scores.rules`."""
