"""The `[learner]` section of the config."""

from typing import Literal, Self

from pydantic import model_validator

from reweigh.experts.learning.rules.earcp.settings import EarcpSettings, HedgeSettings, WhitepaperSettings
from reweigh.experts.settings import Duration, Section

MAX_EXPERTS = 500

RuleName = Literal["auto", "earcp", "whitepaper", "hedge", "mlpol", "mean"]


class LearnerSettings(Section):
    """How weights are learned."""

    rule: RuleName = "auto"
    """The rule that turns outcomes into weights."""
    guard: bool | None = None
    """Bench an expert that suddenly disagrees with the rest, before any label shows it. By default only in `auto`."""
    patience: Duration = "1h"  # type: ignore[assignment]
    """In a binary task, how long an expert may be more alarmed than its peers before the guard benches it."""
    earcp: EarcpSettings = EarcpSettings.model_validate({})
    whitepaper: WhitepaperSettings = WhitepaperSettings.model_validate({})
    hedge: HedgeSettings = HedgeSettings.model_validate({})

    @model_validator(mode="after")
    def _use_every_table(self) -> Self:
        for table in ("earcp", "whitepaper", "hedge"):
            if table != self.rule and getattr(self, table) != type(self).model_fields[table].default:
                raise ValueError(
                    f'[learner.{table}] has no effect under {self.rule}; add rule = "{table}" or remove it'
                )
        return self

    @property
    def guarded(self) -> bool:
        return self.rule == "auto" if self.guard is None else self.guard

    @property
    def context_fields(self) -> tuple[str, ...]:
        """The event fields that go into `Events.context`."""
        return self.earcp.context_fields if self.rule == "earcp" else ()
