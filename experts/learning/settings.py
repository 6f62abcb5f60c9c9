"""The `[learner]` section of the config."""

from typing import Literal

from reweigh.experts.settings import Section


class LearnerSettings(Section):
    """How weights are learned."""

    rule: Literal["auto", "earcp", "whitepaper", "hedge", "mlpol", "mean"] = "auto"
    """The rule that turns outcomes into weights."""

    @property
    def context_fields(self) -> tuple[str, ...]:
        """The event fields that go into `Events.context`."""
        return ()
