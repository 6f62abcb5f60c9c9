"""The `[experts.NAME]` sections of the config."""

from reweigh.experts.settings import Duration, Section


class ExpertSettings(Section):
    """One model, and where its answers come from."""

    field: str | None = None
    python: str | None = None
    topic: str | None = None
    deadline: Duration | None = None
    range: tuple[float, float] | None = None
    shadow: bool = False
