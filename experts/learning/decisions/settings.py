"""The `[decisions]` section of the config."""

from collections.abc import Mapping
from itertools import pairwise
from types import MappingProxyType
from typing import Self

from pydantic import Field, model_validator

from reweigh.experts.errors import UsageError
from reweigh.experts.settings import ConfigSection

MAX_DECISIONS = 20
_LONGEST_NAME = 100


class DecisionSettings(ConfigSection):
    """A band of a binary task's predictions. The most severe comes first, and an event gets the first that fits."""

    rate: float | None = Field(None, ge=0.0001, le=1)
    """The share of all events that get it: those with the highest predictions that no earlier decision took."""
    above: float | None = Field(None, ge=0, lt=1)
    """In place of `rate`, a fixed threshold that the prediction must exceed."""
    blocks: bool = False
    """Such events are stopped, so their silence says nothing: each is withdrawn, unless a label comes for it."""

    @model_validator(mode="after")
    def _have_one_limit(self) -> Self:
        if (self.rate is None) == (self.above is None):
            raise ValueError("write either rate, as in rate = 0.01, or above, as in above = 0.9")
        return self


Decisions = Mapping[str, DecisionSettings]
NO_DECISIONS: Decisions = MappingProxyType({})


def check_decisions(decisions: Decisions, task_kind: str) -> None:
    if decisions and task_kind != "binary":
        raise UsageError("decisions: only for a binary task; remove them")
    if len(decisions) > MAX_DECISIONS:
        raise UsageError(f"decisions: {len(decisions)} is more than the limit of {MAX_DECISIONS}; use fewer")
    if not all(0 < len(name) <= _LONGEST_NAME for name in decisions):
        raise UsageError(f"decisions: give each a name of 1 to {_LONGEST_NAME} characters")
    if total_rate(decisions) > 1 + 1e-9:
        raise UsageError("decisions: the rates add up to more than 1. Each is a share of all events, so 1% is 0.01")
    fixed = [(name, band.above) for name, band in decisions.items() if band.above is not None]
    for (earlier, higher), (later, lower) in pairwise(fixed):
        if lower >= higher:
            raise UsageError(
                f"decisions.{later}: no event could get it, as {earlier} comes first and takes all above {higher:g};"
                " put the most severe first"
            )


def total_rate(decisions: Decisions) -> float:
    return sum(band.rate or 0.0 for band in decisions.values())
