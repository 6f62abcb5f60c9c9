"""What earcp, whitepaper and hedge share: they learn from a whole batch at once, then serve between its labels."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from reweigh.experts.learning.rules.earcp.batch import LabelledBatch
from reweigh.experts.learning.rules.earcp.memory import Memory, Window
from reweigh.experts.learning.rules.earcp.updates import HISTORY
from reweigh.experts.learning.rules.member import Member, MemberOutput, serve_between
from reweigh.experts.learning.rules.rule import ExpertScores, Run
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import ExpertMap, State


class MemoryMember(Member):
    """A member whose state is all in a `Memory`, which fits it to other experts by name."""

    memory: Memory

    def dump(self) -> State:
        return self.memory.save()

    def load(self, state: State, experts: ExpertMap) -> None:
        self.memory.restore(state)


class Weigher(MemoryMember):
    def __init__(self, experts: Sequence[str], delay_half_life: float | None = None) -> None:
        self.memory = Memory(tuple(experts))
        self._half_life = delay_half_life

    @abstractmethod
    def learn(self, batch: LabelledBatch) -> Floats:
        """Return the weights after each outcome."""

    @abstractmethod
    def weights(self) -> Floats:
        """Return a copy of the weights now."""

    def follow(self, run: Run) -> Floats:
        """Learn from a run; return the weights before its first label, and after each."""
        before, batch = self.weights()[None], LabelledBatch.within(run, self._half_life)
        return np.concatenate([before, self.learn(batch)]) if len(batch) else before

    def run(self, run: Run, out: MemberOutput) -> None:
        serve_between(run, self.follow(run), out)

    def publish(self) -> State:
        return {"weights": self.weights()}


class Scored(Weigher):
    """A weigher that has performance and coherence, and keeps their last 50 values."""

    def __init__(self, experts: Sequence[str], delay_half_life: float | None) -> None:
        super().__init__(experts, delay_half_life)
        self._last_performance = Window(self.memory.under("last performance"), HISTORY)
        self._last_coherence = Window(self.memory.under("last coherence"), HISTORY)

    @abstractmethod
    def levels(self) -> tuple[Floats, Floats]:
        """Return copies of each expert's performance and coherence now."""

    def keep_history(self, performance: Floats, coherence: Floats) -> None:
        self._last_performance(performance[-HISTORY:])
        self._last_coherence(coherence[-HISTORY:])

    def expert_scores(self) -> ExpertScores:
        return ExpertScores(*self.levels(), self._last_performance.last.copy(), self._last_coherence.last.copy())
