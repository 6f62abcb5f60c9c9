"""What became of earlier labels: how long ago each was learned, and which were passed over."""

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.member import IGNORED, Flags, Ints
from reweigh.experts.learning.steps import Floats, Step, Steps
from reweigh.experts.learning.stored import State

EXACT_LABELS = 8192
"""A label is found exactly among this many latest ones. Older ones are placed by their time."""
_STRIDE = 1024
_MARKS = 4096


class History:
    def __init__(self) -> None:
        self.state: State = {
            "count": np.zeros(1, np.int64),
            "prints": np.zeros(EXACT_LABELS, np.uint64),
            "marks": np.zeros(_MARKS),
            # The latest label's and the latest event's time, and spans (from, to] on those two clocks.
            "clock": np.full(2, -np.inf),
            "frozen": np.zeros((0, 2)),
            "discarded": np.zeros((0, 2)),
            "unserved": np.zeros((0, 2)),
        }

    @property
    def frozen(self) -> bool:
        return bool(np.isposinf(self.state["frozen"][-1:, 1]).any())

    def freeze(self) -> None:
        if not self.frozen:
            self._open("frozen", self.state["clock"][0], np.inf)

    def thaw(self) -> None:
        if self.frozen:
            self.state["frozen"][-1, 1] = self.state["clock"][0]

    def discard_until(self, later: "History") -> None:
        """Note that all that happened between this history and a later one was rolled back."""
        then, now = self.state["clock"], later.state["clock"]
        self.state |= {name: later.state[name] for name in ("clock", "frozen", "discarded", "unserved")}
        self._open("discarded", np.nextafter(then[0], -np.inf), now[0])
        self._open("unserved", then[1], now[1])

    def within(self, spans: str, times: Floats) -> Flags:
        inside = np.zeros(len(times), np.bool_)
        for start, end in self.state[spans]:
            inside |= (start < times) & (times <= end)
        return inside

    def record(self, steps: Steps, answers: Floats) -> Floats:
        """Return, for each UNDONE, how many labels came after the one that it undoes.

        Steps about a label that was rolled back become IGNORED, in place.
        """
        discarded = self.within("discarded", steps.at)
        since = np.zeros(len(steps.step))
        prints = steps.at.view(np.uint64)
        for column in (steps.served_at, np.fmin(answers[:, 0, 0], np.inf), np.fmin(answers[:, -1, -1], np.inf)):
            prints = prints * np.uint64(0x9E3779B97F4A7C15) + column.view(np.uint64)
        state = (self.state[name] for name in ("count", "prints", "marks", "clock"))
        _record(steps.step, steps.at, prints, discarded, since, *state)
        return since

    def _open(self, spans: str, start: float, end: float) -> None:
        self.state[spans] = np.vstack([self.state[spans][-255:], [start, end]])


@kernel
def _record(
    step: NDArray[np.uint8],
    at: Floats,
    prints: NDArray[np.uint64],
    discarded: Flags,
    since: Floats,
    count: Ints,
    latest: NDArray[np.uint64],
    marks: Floats,
    clock: Floats,
) -> None:
    for k in range(len(step)):
        if step[k] == Step.SERVED:
            clock[1] = max(clock[1], at[k])
        elif step[k] == Step.LABELLED or step[k] == Step.SILENT:
            clock[0] = max(clock[0], at[k])
            latest[count[0] % EXACT_LABELS] = prints[k]
            marks[count[0] // _STRIDE % _MARKS] = clock[0]
            count[0] += 1
        elif step[k] == Step.UNDONE or (step[k] == Step.SETTLED and discarded[k]):
            back, reach = 0, min(count[0], EXACT_LABELS)
            while back < reach and latest[(count[0] - 1 - back) & (EXACT_LABELS - 1)] != prints[k]:
                back += 1
            if back == reach and discarded[k]:
                step[k] = IGNORED
            # In doubt, take it for older than it is: too little is then taken back, never too much.
            while reach <= back < min(count[0], _STRIDE * _MARKS):
                if marks[(count[0] - 1 - back) // _STRIDE % _MARKS] < at[k]:
                    break
                back += _STRIDE
            since[k] = back if step[k] == Step.UNDONE else 0
