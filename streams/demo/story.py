"""What the demo has seen so far. It tells only of what it saw happen, never of what the script says should."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from reweigh.experts.learning.steps import Floats
from reweigh.streams.core.learner.status import Status
from reweigh.streams.demo.script import BEST, MODELS, Script
from reweigh.streams.kafka.commands.feed import Sent

PREFIX = "tx-"
RECENT_EVENTS = 600
SCORED = (*MODELS, "equal weights", "ensemble")

MomentKind = Literal["start", "labels", "trust", "break", "alert", "bench", "news", "mend", "release"]


class Moment(NamedTuple):
    at: float
    text: str


@dataclass
class Losses:
    """Squared error against the simulator's truth, in the order of SCORED."""

    sums: Floats = field(default_factory=lambda: np.zeros(len(SCORED)))
    counts: Floats = field(default_factory=lambda: np.zeros(len(SCORED)))

    def add(self, errors: Floats, sign: int = 1) -> None:
        self.sums += sign * np.nan_to_num(errors)
        self.counts += sign * ~np.isnan(errors)

    def __getitem__(self, name: str) -> float | None:
        column = SCORED.index(name)
        return float(self.sums[column] / self.counts[column]) if self.counts[column] else None


class Story:
    def __init__(self, script: Script) -> None:
        self.script = script
        self.now = 0.0
        self.sent = Sent()
        self.status: Status | None = None
        self.predictions = 0
        self.weights: dict[str, float] = dict.fromkeys(MODELS, 1 / len(MODELS))
        self.history: list[tuple[float, dict[str, float]]] = []
        self.moments: dict[MomentKind, Moment] = {}
        self.recent, self.whole = Losses(), Losses()
        self.phases = {name: Losses() for name in ("before", "broken", "mended")}
        self.repeats = 0
        self._unanswered: dict[int, bool] = {}
        """Whether each event that has no prediction yet is fraud."""
        self._start: float | None = None
        self._told = 0
        self._errors: deque[Floats] = deque()
        self._counts: deque[tuple[float, int]] = deque(maxlen=12)

    def note_sending(self, number: int, fraud: bool, clock: float) -> None:
        """The story's time starts with its first event."""
        self._unanswered[number] = fraud
        self._start = clock if self._start is None else self._start
        self.now = clock - self._start
        if number == 0:
            self._tell("start", f"Four models score each payment. Labels come {self.script.delay:.3g} s late.")
        elif number == self.script.broken.start:
            self._tell("break", f"A vendor flips its device score, and {BEST} breaks.")
        elif number == self.script.broken.stop:
            self._tell("mend", "The vendor mends the score.")

    def hear(self, prediction: dict[str, Any]) -> None:
        number = int(prediction["id"].removeprefix(PREFIX))
        if number not in self._unanswered:
            self.repeats += 1
            return
        answers = [prediction["experts"][name] for name in MODELS]
        given = [answer for answer in answers if answer is not None]
        predicted = np.array(
            [*answers, sum(given) / len(given) if given else None, prediction["prediction"]], dtype=float
        )
        errors = (predicted - self._unanswered.pop(number)) ** 2
        broken = self.script.broken
        phase = "before" if number < broken.start else "broken" if number in broken else "mended"
        for losses in (self.phases[phase], self.whole, self.recent):
            losses.add(errors)
        self._errors.append(errors)
        if len(self._errors) > RECENT_EVENTS:
            self.recent.add(self._errors.popleft(), sign=-1)
        self.predictions += 1
        self.weights = prediction["weights"]

    def advance(self, clock: float) -> list[Moment]:
        """Move the time on, and return what there is to tell that is new."""
        self.now = 0.0 if self._start is None else clock - self._start
        self.history.append((self.now, self.weights))
        self._counts.append((self.now, self.predictions))
        if self.now >= self.labels_can_tell_at:
            self._tell("news", "Labels about the break start to arrive.")
        if self.status:
            self._notice(self.status)
        news, self._told = list(self.moments.values())[self._told :], len(self.moments)
        return news

    @property
    def labels_can_tell_at(self) -> float:
        return self.moments["break"].at + self.script.delay if "break" in self.moments else math.inf

    @property
    def learned(self) -> int:
        return self.status.learner.learned if self.status else 0

    @property
    def unlabelled(self) -> int:
        return max(self.predictions - self.learned, 0)

    @property
    def throughput(self) -> float:
        (then, before), (now, after) = self._counts[0], self._counts[-1]
        return (after - before) / (now - then) if now > then else 0.0

    @property
    def finished(self) -> bool:
        return self.predictions >= self.script.events and self.learned >= self.script.labelled

    def _notice(self, status: Status) -> None:
        best = status.learner.experts[BEST]
        if status.learner.learned:
            self._tell("labels", "The first labels arrive, and the weights start to move.")
        if "break" not in self.moments and status.learner.learned > 500 and self.weights[BEST] > 0.5:
            self._tell("trust", f"{BEST} has earned {self.weights[BEST]:.0%} of the weight.")
        if best.benched and self.weights[BEST] == 0:  # not until predictions show it
            unaided = "" if "news" in self.moments else " No label has shown the break yet."
            self._tell("bench", f"The guard benches {BEST}.{unaided}")
        elif not best.benched and "bench" in self.moments:
            self._tell("release", f"The guard lets {BEST} back.")
        elif best.alert:
            self._tell("alert", f"Alert: {BEST} disagrees with the other models.")

    def _tell(self, kind: MomentKind, text: str) -> None:
        self.moments.setdefault(kind, Moment(self.now, text))
