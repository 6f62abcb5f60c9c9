"""Running the learner, and the rules that it is compared with, over a stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reweigh.experts.learning.learner import Learner
from reweigh.experts.learning.outcomes import Floats
from reweigh.experts.learning.settings import LearnerSettings, RuleName
from reweigh.experts.learning.weights import Served
from reweigh.streams.replay.stream import Stream

RIVAL_RULES: tuple[RuleName, ...] = ("hedge", "mlpol")
SNAPSHOTS = 120
OWN_SHARE = 0.7
"""About how much of the work is the ensemble's own rule."""


@dataclass(frozen=True)
class Run:
    stream: Stream
    shadows: tuple[str, ...]
    learner: Learner
    served: Served
    rivals: dict[str, Floats]
    """What each rival rule predicted."""
    coherence: dict[float, list[float]]
    """Each expert's, at times along the stream."""


def run(
    stream: Stream,
    settings: LearnerSettings,
    shadows: Sequence[str] = (),
    folder: Path = Path(),
    progress: Callable[[float], None] = lambda share: None,
) -> Run:
    steps, rows = stream.schedule.steps, stream.schedule.rows
    clock = np.maximum.accumulate(steps.served_at)
    coherence: dict[float, list[float]] = {}

    def new_learner(settings: LearnerSettings) -> Learner:
        return Learner(
            stream.task,
            stream.experts,
            settings,
            shadows=shadows,
            silence=stream.silence,
            ttl=stream.ttl,
            folder=folder,
        )

    def watch(done: int) -> None:
        progress(OWN_SHARE * done / len(rows))
        now = float(clock[done - 1])
        if now not in coherence and done * SNAPSHOTS >= len(coherence) * len(rows):
            coherence[now] = [expert.coherence for expert in learner.diagnostics().experts.values()]

    learner = new_learner(settings)
    served = learner.replay(stream.events, steps, rows, watch)
    rivals: dict[str, Floats] = {}
    for rule in RIVAL_RULES:
        plain = LearnerSettings(rule=rule)
        rivals[rule] = (
            served if plain == settings else new_learner(plain).replay(stream.events, steps, rows)
        ).prediction
        progress(OWN_SHARE + (1 - OWN_SHARE) * len(rivals) / len(RIVAL_RULES))
    return Run(stream, tuple(shadows), learner, served, rivals, coherence)
