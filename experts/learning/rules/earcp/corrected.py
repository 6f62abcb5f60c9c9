"""The corrected EARCP: measures → scores from 0 to 1 → their weighted sum → an update → an exact floor.

With P an expert's smoothed performance and C its smoothed coherence, each moved to 0…1 across the experts, the default
is w ∝ exp(η × (β P + (1 − β) C)), lifted so that no weight is under `w_min`.

Source: Amega, "EARCP", 2025, as in `whitepaper.py`. docs/rules.md lists what is corrected, and why.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.rules.earcp.agreement import choose_agreement
from reweigh.experts.learning.rules.earcp.batch import LabelledBatch
from reweigh.experts.learning.rules.earcp.coherence import Coherence, Diversity, PeerChoice, SampledPeers, all_peers
from reweigh.experts.learning.rules.earcp.losses import choose_loss
from reweigh.experts.learning.rules.earcp.performance import BINS, PERFORMANCES, Calibration, Measure
from reweigh.experts.learning.rules.earcp.settings import EarcpSettings
from reweigh.experts.learning.rules.earcp.updates import UPDATES, ByRollingRange, by_current_range, floored, move
from reweigh.experts.learning.rules.earcp.weigher import Scored
from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task

NUMBERS_AT_ONCE = 1_000_000
GAMMA_PERIOD = 16
"""An adaptive γ is set again after this many outcomes."""
MOST_IN_FLOORS = 0.6
"""The most weight that floors hold between them, unless the user sets the floor."""


class Earcp(Scored):
    def __init__(self, task: Task, experts: Sequence[str], settings: EarcpSettings, folder: Path) -> None:
        super().__init__(experts, settings.delay_half_life)
        self._settings = settings = settings.with_preset()
        self.floor = _floor(settings, len(experts))
        self._weights = self.memory.per_expert("weights", start=1 / len(experts))
        self._count = self.memory.shared("count", np.zeros(1))
        self._gamma = np.array([settings.gamma])
        if settings.adaptive_gamma:
            self.memory.shared("gamma", self._gamma)
        largest_row = len(experts) * max(task.width * BINS, settings.window, settings.peers or 0)
        self._period = GAMMA_PERIOD if settings.adaptive_gamma else max(NUMBERS_AT_ONCE // largest_row, 1)

        # A measure's state is kept under the settings that give it its meaning, so changing one restarts only that.
        loss = choose_loss(settings.loss, task, folder)
        memory = self.memory.under(f"{settings.performance} of {settings.loss}")
        performance = PERFORMANCES[settings.performance](memory, task, settings.alpha_p, loss)
        memory = self.memory.under(f"coherence by {settings.agreement}")
        peers: PeerChoice = SampledPeers(memory, settings.peers, settings.seed) if settings.peers else all_peers
        agreement = choose_agreement(memory, task, settings, self._gamma, folder)
        self._coherence = Coherence(memory, settings.alpha_c, *agreement, peers)
        self._performance = self.memory.per_expert("performance")
        self._measures: dict[str, Measure] = {"accuracy": performance, "coherence": self._coherence}

        self._shares = settings.shares
        if "calibration" in self._shares:
            self._measures["calibration"] = Calibration(self.memory.under("calibration"), task, settings.alpha_p)
        if "diversity" in self._shares:
            self._measures["diversity"] = Diversity(self.memory.under("diversity"), settings.alpha_c)
        if "cost" in self._shares:
            cheapness = -np.array([settings.costs[name] for name in experts])
            self._measures["cost"] = lambda batch: np.broadcast_to(cheapness, batch.awake.shape)
        rolling = settings.normalisation == "rolling"
        self._normalisers = {
            name: ByRollingRange(self.memory.under(name)) if rolling else by_current_range for name in self._shares
        }

    def learn(self, batch: LabelledBatch) -> Floats:
        """Go a period at a time, which bounds the arrays and lets the weights feed back into γ."""
        paths, start = [], 0
        while start < len(batch):
            part = batch[start : start + self._period - int(self._count[0]) % self._period]
            paths.append(self._learn_period(part))
            start += len(part)
            self._count += len(part)
            if self._settings.adaptive_gamma and self._count[0] % self._period == 0:
                self._gamma[0] = self._settings.gamma * sharpening(self.weights())
        return floored(np.concatenate(paths), self.floor)

    def _learn_period(self, batch: LabelledBatch) -> Floats:
        settings = self._settings
        levels = {name: measure(batch) for name, measure in self._measures.items()}
        self.keep_history(levels["accuracy"], levels["coherence"])
        self._performance[:] = levels["accuracy"][-1]
        scores = np.zeros(batch.awake.shape)
        for name, share in self._shares.items():
            scores += share * self._normalisers[name](np.where(batch.awake, levels[name], np.nan))
        times, plus = UPDATES[settings.update](np.minimum(scores, settings.s_max), settings.eta)
        return move(self._weights, times, plus, self.floor)

    def weights(self) -> Floats:
        return floored(self._weights[None], self.floor)[0]

    def levels(self) -> tuple[Floats, Floats]:
        return self._performance.copy(), self._coherence.level()


def sharpening(weights: Floats) -> float:
    """What an adaptive γ is multiplied by: from ¼ at equal weights up to 4 when one expert has them all."""
    entropy = -(weights * np.log(weights)).sum() / np.log(max(len(weights), 2))
    return float(4.0 ** (1 - 2 * entropy))


def _floor(settings: EarcpSettings, experts: int) -> float:
    if "w_min" not in settings.model_fields_set:
        return min(settings.w_min, MOST_IN_FLOORS / experts)
    if experts * settings.w_min > 1:
        raise UsageError(
            f"w_min = {settings.w_min:g} for each of {experts} is more than 1; set it under {1 / experts:.3g}"
        )
    return settings.w_min
