"""Whether a worker's stages get their work done. A process that only runs, and only retries, is not healthy."""

import time
from dataclasses import dataclass
from typing import Literal

StageName = Literal["intake", "ledger", "learner"]

FORGET_AFTER_S = 30
"""A stage that has not failed for this long is doing something else, such as a restore."""
LONGEST_BATCH_S = 300
"""A Kafka quota can hold a batch for minutes."""


@dataclass
class Stall:
    """Failures with no progress between them. Times are monotonic."""

    first_at: float
    last_at: float
    first_reason: str
    reason: str


def first_and_latest(first: str, latest: str) -> str:
    """The first error is often the cause, and later ones only its effects."""
    return first if first == latest else f"{first}; then {latest}"


class StageProgress:
    def __init__(self) -> None:
        self.stalls: dict[StageName, Stall] = {}
        self.busy_since: dict[StageName, float] = {}
        """When each stage took the batch that it has in hand."""

    def failed(self, stage: StageName, reason: str) -> None:
        now, stall = time.monotonic(), self.stalls.get(stage)
        if stall and now - stall.last_at < FORGET_AFTER_S:
            stall.last_at, stall.reason = now, first_and_latest(stall.first_reason, reason)
        else:
            self.stalls[stage] = Stall(now, now, reason, reason)

    def why_stalled(self, for_s: float) -> str | None:
        """Name a stage that has kept failing for at least this long, or that hangs."""
        now = time.monotonic()
        for stage, stall in self.stalls.items():
            if stall.last_at - stall.first_at >= for_s and now - stall.last_at < FORGET_AFTER_S:
                return f"the {stage} has made no progress for {now - stall.first_at:,.0f} s: {stall.reason}"
        for stage, since in self.busy_since.items():
            if now - since > LONGEST_BATCH_S:
                return f"the {stage} has been on one batch for {now - since:,.0f} s"
        return None
