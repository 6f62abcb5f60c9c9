"""What earcp, whitepaper and hedge share: they learn from a whole block at once, then serve between its lessons."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from reweigh.experts.learning.rules.earcp.lesson import Lesson
from reweigh.experts.learning.rules.earcp.memory import Memory, Window
from reweigh.experts.learning.rules.earcp.updates import HISTORY
from reweigh.experts.learning.rules.member import Ints, Member, Run, serve_between
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import State


class Remembering(Member):
    """A member whose state is all in a `Memory`, which fits it to other experts by name."""

    memory: Memory

    @property
    def state(self) -> State:
        return self.memory.save()

    @state.setter
    def state(self, state: State) -> None:
        self.memory.restore(state)

    def adopt(self, state: State, source: Ints) -> None:
        self.memory.restore(state)


class Weigher(Remembering):
    def __init__(self, experts: Sequence[str], delay_half_life: float | None = None) -> None:
        self.memory = Memory(tuple(experts))
        self._half_life = delay_half_life

    @abstractmethod
    def learn(self, lesson: Lesson) -> Floats:
        """Return the weights after each outcome."""

    @abstractmethod
    def weights(self) -> Floats:
        """Return a copy of the weights now."""

    def follow(self, run: Run) -> Floats:
        """Learn from a run; return the weights before its first lesson, and after each."""
        before, lesson = self.weights()[None], Lesson.within(run, self._half_life)
        return np.concatenate([before, self.learn(lesson)]) if len(lesson) else before

    def run(self, run: Run, used: Floats, said: Floats) -> None:
        serve_between(run, self.follow(run), used, said)

    def publish(self) -> State:
        return {"weights": self.weights()}


class Scored(Weigher):
    """A weigher that has performance and coherence, and keeps their last 50 values."""

    def __init__(self, experts: Sequence[str], delay_half_life: float | None) -> None:
        super().__init__(experts, delay_half_life)
        self._trails = [Window(self.memory.under(name), HISTORY) for name in ("last performance", "last coherence")]

    def note(self, performance: Floats, coherence: Floats) -> None:
        for trail, levels in zip(self._trails, (performance, coherence), strict=True):
            trail(levels[-HISTORY:])

    def trails(self) -> tuple[Floats, Floats]:
        return self._trails[0].last.copy(), self._trails[1].last.copy()
