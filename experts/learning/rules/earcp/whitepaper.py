"""EARCP exactly as Mike Amega published it in 2025, faults included, for reproducing the paper.

    P ← α_p P − (1 − α_p) loss,    C ← α_c C + (1 − α_c) agreement,    w ∝ max(softmax(η (β P̃ + (1 − β) C̃)), w_min)

P̃ and C̃ are P and C moved to 0…1 across the experts.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.rules.earcp.agreement import Distance, as_answered, top_class
from reweigh.experts.learning.rules.earcp.batch import LabelledBatch
from reweigh.experts.learning.rules.earcp.coherence import Coherence, all_peers
from reweigh.experts.learning.rules.earcp.losses import choose_loss
from reweigh.experts.learning.rules.earcp.memory import Smoother
from reweigh.experts.learning.rules.earcp.settings import WhitepaperSettings
from reweigh.experts.learning.rules.earcp.updates import move
from reweigh.experts.learning.rules.earcp.weigher import Scored
from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task

EPSILON = 1e-8


class Whitepaper(Scored):
    """The paper has no rule for a missing answer; here that expert sleeps."""

    def __init__(self, task: Task, experts: Sequence[str], settings: WhitepaperSettings, folder: Path) -> None:
        super().__init__(experts, settings.delay_half_life)
        if task.kind != "regression" and "gamma" in settings.model_fields_set:
            raise UsageError("gamma would have no effect, as this rule compares top classes in this task; remove it")
        self._settings = settings = settings.with_preset()
        agree = Distance(np.array([settings.gamma])) if task.kind == "regression" else top_class
        self._loss = choose_loss(settings.loss, task, folder)
        self._performance = Smoother(self.memory.under("performance"), [settings.alpha_p], newcomer=0.0)
        self._coherence = Coherence(self.memory.under("coherence"), settings.alpha_c, as_answered, agree, all_peers)
        self._weights = self.memory.per_expert("weights", start=1 / len(experts))

    def learn(self, batch: LabelledBatch) -> Floats:
        settings = self._settings
        losses = np.clip(self._loss(batch.answers, batch.label[:, None]), 0, 1) * batch.discount[:, None]
        batch = replace(batch, discount=np.ones(len(batch)))
        performance, coherence = self._performance(-losses, batch), self._coherence(batch)
        self.keep_history(performance, coherence)
        p, c = (_normalise(np.where(batch.awake, levels, np.nan)) for levels in (performance, coherence))
        scores = np.clip(settings.beta * p + (1 - settings.beta) * c, -settings.s_max, settings.s_max)
        weights = np.exp(settings.eta * scores)
        weights = np.maximum(weights / np.nansum(weights, axis=1, keepdims=True), settings.w_min)
        return move(self._weights, 0 * weights, weights, floor=0.0)

    def weights(self) -> Floats:
        return self._weights.copy()

    def levels(self) -> tuple[Floats, Floats]:
        return self._performance.level(), self._coherence.level()


def _normalise(levels: Floats) -> Floats:
    low = np.fmin.reduce(levels, axis=1, keepdims=True)
    span = np.fmax.reduce(levels, axis=1, keepdims=True) - low
    return np.where(span < EPSILON, 0.5 + 0 * levels, (levels - low) / (span + EPSILON))
