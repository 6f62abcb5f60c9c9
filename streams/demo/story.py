"""What the demo has seen so far. It tells only of what it saw happen, never of what the script says should."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from reweigh.experts.learning.outcomes import Floats
from reweigh.streams.core.status import Status
from reweigh.streams.demo.script import BEST, MODELS, Script
from reweigh.streams.kafka.feed import Sent

PREFIX = "tx-"
RECENT_EVENTS = 600
SCORED = (*MODELS, "equal weights", "ensemble")

Beat = Literal["start", "labels", "trust", "break", "alert", "bench", "news", "mend", "release"]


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
        self.moments: dict[Beat, Moment] = {}
        self.recent, self.whole = Losses(), Losses()
        self.phases = {name: Losses() for name in ("before", "broken", "mended")}
        self.unanswered: dict[int, bool] = {}
        """Whether each event that has no prediction yet is fraud."""
        self.repeats = 0
        self._errors: deque[Floats] = deque()
        self._counts: deque[tuple[float, int]] = deque(maxlen=12)

    def hear(self, prediction: dict[str, Any]) -> None:
        number = int(prediction["id"].removeprefix(PREFIX))
        if number not in self.unanswered:
            self.repeats += 1
            return
        answers = [prediction["experts"][name] for name in MODELS]
        given = [answer for answer in answers if answer is not None]
        said = np.array([*answers, sum(given) / len(given) if given else None, prediction["prediction"]], dtype=float)
        errors = (said - self.unanswered.pop(number)) ** 2
        broken = self.script.broken
        phase = "before" if number < broken.start else "broken" if number in broken else "mended"
        for losses in (self.phases[phase], self.whole, self.recent):
            losses.add(errors)
        self._errors.append(errors)
        if len(self._errors) > RECENT_EVENTS:
            self.recent.add(self._errors.popleft(), sign=-1)
        self.predictions += 1
        self.weights = prediction["weights"]

    def advance(self, now: float, sent: Sent) -> list[Moment]:
        """Move the clock on, and return what there is to tell that is new."""
        self.now, self.sent = now, sent
        self.history.append((now, self.weights))
        self._counts.append((now, self.predictions))
        told = len(self.moments)
        self._notice_the_stream()
        if self.status:
            self._notice_the_learner(self.status)
        return list(self.moments.values())[told:]

    @property
    def learned(self) -> int:
        return self.status.learner.learned if self.status else 0

    @property
    def pending(self) -> int:
        return max(self.predictions - self.learned, 0)

    @property
    def throughput(self) -> float:
        (then, before), (now, after) = self._counts[0], self._counts[-1]
        return (after - before) / (now - then) if now > then else 0.0

    @property
    def finished(self) -> bool:
        return self.predictions >= self.script.events and self.learned >= self.script.labelled

    def _notice_the_stream(self) -> None:
        broken, delay = self.script.broken, self.script.delay
        self._tell("start", f"Four models score each payment. Labels come {delay:.3g} s late.")
        if self.sent.events > broken.start:
            self._tell("break", f"A vendor flips its device score, and {BEST} breaks.")
        if self.sent.labels > broken.start:
            self._tell("news", "The first label about the break arrives.")
        if self.sent.events > broken.stop:
            self._tell("mend", "The vendor mends the score.")

    def _notice_the_learner(self, status: Status) -> None:
        best = status.learner.experts[BEST]
        if status.learner.learned:
            self._tell("labels", "The first labels arrive, and the weights start to move.")
        if "break" not in self.moments and status.learner.learned > 500 and self.weights[BEST] > 0.5:
            self._tell("trust", f"{BEST} has earned {self.weights[BEST]:.0%} of the weight.")
        if best.benched:
            unaided = "" if "news" in self.moments else " No label has shown the break yet."
            self._tell("bench", f"The guard benches {BEST}.{unaided}")
        elif "bench" in self.moments:
            self._tell("release", f"The guard lets {BEST} back.")
        elif best.alert:
            self._tell("alert", f"Alert: {BEST} disagrees with the other models.")

    def _tell(self, beat: Beat, text: str) -> None:
        self.moments.setdefault(beat, Moment(self.now, text))
