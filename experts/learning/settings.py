"""The `[learner]` section of the config. The rules' names and their own tables come from the registry."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from reweigh.experts.learning.rules.registry import RULES
from reweigh.experts.settings import ConfigSection, Duration

MAX_EXPERTS = 500

_DEFAULT_TABLES = {name: entry.settings() for name, entry in RULES.items() if entry.settings}

if TYPE_CHECKING:
    RuleName = str
    RuleTables = ConfigSection
else:
    RuleName = Literal[*RULES]
    RuleTables = create_model(
        "RuleTables", __base__=ConfigSection, **{name: (type(table), table) for name, table in _DEFAULT_TABLES.items()}
    )


class LearnerSettings(RuleTables):
    """How weights are learned."""

    rule: RuleName = "auto"
    """The rule that learns from outcomes. Every one but `auto` predicts a weighted mean of the answers."""
    guard: bool | None = None
    """Bench an expert that suddenly disagrees with the rest, before any label shows it. On under `auto` and `blend`."""
    patience: Duration = "1h"  # type: ignore[assignment]
    """In a binary task, how long an expert may be more alarmed than its peers before the guard benches it."""
    interval: float | None = Field(default=None, ge=0.5, le=0.999)
    """In a regression, add `lower` and `upper` to each prediction, to hold this share of labels, such as 0.9."""

    @model_validator(mode="after")
    def _use_every_table(self) -> Self:
        for name, default in _DEFAULT_TABLES.items():
            if name != self.rule and getattr(self, name) != default:
                raise ValueError(f'[learner.{name}] has no effect under {self.rule}; add rule = "{name}" or remove it')
        return self

    @property
    def of_rule(self) -> Any:
        """The chosen rule's own settings, or None if it has none."""
        return getattr(self, self.rule) if self.rule in _DEFAULT_TABLES else None

    @property
    def guarded(self) -> bool:
        return RULES[self.rule].guarded if self.guard is None else self.guard

    @property
    def context_fields(self) -> tuple[str, ...]:
        """The event fields that go into `Events.context`. A rule's settings ask for them under this same name."""
        return getattr(self.of_rule, "context_fields", ())
