"""The guard benches an expert that suddenly stops resembling its peers, which it can see before any label comes.

Each served event adds to or takes from three scores per expert, each a cumulative sum that sounds at 1:

    far      its distance from the median of the others is many times its usual one, and theirs is not
    astray   it used to rise and fall with that median, and no longer does
    stuck    it repeats one answer while that median moves, far longer than it ever has

An expert is odd from when one sounds until all have died down. What is usual for it stands still meanwhile.
"""

from typing import NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.member import Flags, Ints, Run
from reweigh.experts.learning.outcomes import Floats, Step
from reweigh.experts.learning.stored import State, carry
from reweigh.experts.task import Task

WARM_UP = 1000
"""Events that an expert must answer, beside two peers or more, before it is judged."""
APPEAL_LABELS = 100
SYMPTOMS = ("is far from the other experts", "has stopped moving with the other experts", "repeats one answer")

_MEMORY = 20_000
_FAR_EVIDENCE = 30.0
_ASTRAY_EVIDENCE = 80.0
_CEILING = 1.5

# The rows of `file`, which has a column per expert. Those before _BENCHINGS are cleared when a new normal is accepted.
_FAR, _ASTRAY, _STUCK, _SEEN, _REACH, _MOVES, _CONCORD, _REPEATS, _LONGEST, _EXCESS = range(10)
_ODD, _ODD_SINCE, _ALARMED, _BENCHED, _APPEALS, _POSITIVES, _LEAD, _BENCHINGS = range(10, 18)


class Room(NamedTuple):
    ordered: Floats
    peers: Floats
    """Shape (width, experts): the median of the others."""
    distance: Floats


class Guard:
    def __init__(self, task: Task, experts: int, patience: float) -> None:
        self._binary = task.kind == "binary"
        self._patience = patience
        self._room = Room(np.empty(experts), np.empty((task.width, experts)), np.empty(experts))
        self.state: State = {
            "file": np.zeros((_BENCHINGS + 1, experts)),
            "last answers": np.full((task.width, experts), np.nan),
            "last peers": np.full((task.width, experts), np.nan),
        }

    @property
    def benched(self) -> Flags:
        return self.state["file"][_BENCHED] > 0

    @property
    def benchings(self) -> list[int]:
        return self.state["file"][_BENCHINGS].astype(int).tolist()

    def alerts(self) -> list[str | None]:
        def describe(file: Floats) -> str | None:
            if not file[_ODD]:
                return None
            return SYMPTOMS[int(file[_ODD]) - 1] + (", and is more alarmed" if file[_ALARMED] else "")

        return [describe(file) for file in self.state["file"].T]

    def watch(self, run: Run, benched: Flags) -> None:
        """Take a run whose answers include benched experts', and add this guard's verdict to `benched` in a replay."""
        _watch(run, benched, self._binary, self._patience, *self.state.values(), self._room)

    def release(self, expert: int) -> None:
        """Accept how it behaves now as its normal."""
        self.state["file"][:_BENCHINGS, expert] = 0

    def adopt(self, state: State, source: Ints) -> None:
        for name, array in self.state.items():
            carry(state[name], array, source)
        if len(source) != state["file"].shape[1] or (source < 0).any():
            # With other peers the usual figures no longer hold. A benched expert keeps its own, to be let back by.
            self.state["file"][:_BENCHINGS, ~self.benched] = 0


@kernel
def _sort(values: Floats, count: int) -> None:
    gap = count // 8 + 1
    while True:
        for i in range(gap, count):
            value, j = values[i], i
            while j >= gap and values[j - gap] > value:
                values[j] = values[j - gap]
                j -= gap
            values[j] = value
        if gap == 1:
            return
        gap = gap // 3 + 1


@kernel
def _compare(answers: Floats, room: Room) -> int:
    """Find each expert's peers' median and its distance from it. Return how many answered."""
    experts, width = answers.shape
    ordered, count = room.ordered, 0
    for d in range(width):
        count = 0
        for i in range(experts):
            if not np.isnan(answers[i, 0]):
                ordered[count] = answers[i, d]
                count += 1
        if count < 3:
            return count
        _sort(ordered, count)
        low, high = (count - 2) // 2, (count - 1) // 2
        for i in range(experts):
            answer = answers[i, d]
            median = (ordered[low + (answer <= ordered[low])] + ordered[high + (answer <= ordered[high])]) / 2
            room.peers[d, i] = median
            room.distance[i] = abs(answer - median) + (room.distance[i] if d else 0.0)
    return count


@kernel
def _unrest(file: Floats, room: Room) -> float:
    """How many times its usual reach the middle expert is from its peers: when all disagree, no one is to blame."""
    count = 0
    for i in range(len(room.distance)):
        if room.distance[i] >= 0 and file[_REACH, i] > 0:
            room.ordered[count] = room.distance[i] / file[_REACH, i]
            count += 1
    _sort(room.ordered, count)
    return room.ordered[(count - 1) // 2]


@kernel
def _observe(answers: Floats, file: Floats, last_answers: Floats, last_peers: Floats, room: Room) -> None:
    experts, width = answers.shape
    unrest = -1.0
    for i in range(experts):
        if np.isnan(answers[i, 0]):
            continue
        together, repeated, moved = 0.0, True, False
        for d in range(width):
            own, theirs = answers[i, d] - last_answers[d, i], room.peers[d, i] - last_peers[d, i]
            together += own * theirs
            repeated &= own == 0
            moved |= abs(theirs) > 0
            last_answers[d, i], last_peers[d, i] = answers[i, d], room.peers[d, i]
        concord = (together > 0) - (together < 0)
        distance, reach = room.distance[i], file[_REACH, i]
        file[_REPEATS, i] = file[_REPEATS, i] + moved if repeated else 0.0
        file[_EXCESS, i] += 0.03 * (answers[i, 0] - room.peers[0, i] - file[_EXCESS, i])

        if file[_SEEN, i] >= WARM_UP:
            evidence = -0.5
            if distance > 2 * reach > 0:
                unrest = _unrest(file, room) if unrest < 0 else unrest
                evidence = min(max(np.log2(distance / reach / max(unrest, 1.0)), 0.0) ** 2, _FAR_EVIDENCE / 3) - 0.5
            file[_FAR, i] = min(max(file[_FAR, i] + evidence / _FAR_EVIDENCE, 0.0), _CEILING)
            if moved:
                evidence = 0.4 * file[_CONCORD, i] - concord if file[_CONCORD, i] > 0.4 else -1.0
                file[_ASTRAY, i] = min(max(file[_ASTRAY, i] + evidence / _ASTRAY_EVIDENCE, 0.0), _CEILING)
            file[_STUCK, i] = min(file[_REPEATS, i] / (30 + 4 * file[_LONGEST, i]), _CEILING)
        if file[_ODD, i]:
            continue

        file[_SEEN, i] += 1
        if distance > 0:  # The reach tracks the 95th percentile of the distance, by small multiplicative steps.
            pace = max(10 / (file[_SEEN, i] + 2), 0.005)
            file[_REACH, i] = reach * (1 + pace if distance > reach else 1 / (1 + pace / 19)) if reach else distance
        if moved:
            file[_MOVES, i] = min(file[_MOVES, i] + 1, _MEMORY)
            file[_CONCORD, i] += (concord - file[_CONCORD, i]) / file[_MOVES, i]
        if file[_SEEN, i] <= WARM_UP:
            file[_LONGEST, i] = max(file[_LONGEST, i], file[_REPEATS, i])


@kernel
def _judge(file: Floats, now: float, binary: bool, patience: float, answered: int, room: Room) -> None:
    odd = 0
    for i in range(file.shape[1]):
        loudest = max(file[_FAR, i], file[_ASTRAY, i], file[_STUCK, i])
        if loudest >= 1 and not file[_ODD, i]:
            file[_ODD, i] = 1 + (_FAR if file[_FAR, i] >= 1 else _STUCK if file[_STUCK, i] >= 1 else _ASTRAY)
            file[_ODD_SINCE, i], file[_ALARMED, i] = now, binary and file[_EXCESS, i] > 0
        elif file[_ODD, i] and loudest < 0.1:
            for row in range(_ODD, _BENCHINGS):
                file[row, i] = 0.0
        odd += file[_ODD, i] > 0 and not np.isnan(room.distance[i])
    if odd == 0:
        return
    for i in range(file.shape[1]):
        if not file[_ODD, i] or np.isnan(room.distance[i]):
            continue
        if 2 * odd >= answered:  # When most look odd, it is the world that changed.
            if not file[_BENCHED, i]:
                _forget(file, i)
        elif not file[_BENCHED, i] and max(file[_FAR, i], file[_ASTRAY, i], file[_STUCK, i]) >= 1:
            if not file[_ALARMED, i] or now - file[_ODD_SINCE, i] >= patience:
                file[_BENCHED, i] = 1
                file[_BENCHINGS, i] += 1


@kernel
def _forget(file: Floats, expert: int) -> None:
    for row in range(_BENCHINGS):
        file[row, expert] = 0.0


@kernel
def _hear_appeals(answers: Floats, label: Floats, benched: Flags, binary: bool, file: Floats, room: Room) -> None:
    """Let an expert back if labels from its time on the bench show that it beat its peers' median."""
    for i in range(len(answers)):
        if not (benched[i] and file[_BENCHED, i]) or np.isnan(answers[i, 0]) or _compare(answers, room) < 3:
            continue
        for d in range(len(label)):
            file[_LEAD, i] += (room.peers[d, i] - label[d]) ** 2 - (answers[i, d] - label[d]) ** 2
        file[_APPEALS, i] += 1
        file[_POSITIVES, i] += label[0]
        # Without both classes, an expert stuck at 0 or 1 would win.
        both = not binary or min(file[_POSITIVES, i], file[_APPEALS, i] - file[_POSITIVES, i]) >= 10
        if file[_APPEALS, i] >= APPEAL_LABELS and both:
            if file[_LEAD, i] > 0:
                _forget(file, i)
            file[_APPEALS, i] = file[_POSITIVES, i] = file[_LEAD, i] = 0.0


@kernel
def _watch(
    run: Run,
    benched: Flags,
    binary: bool,
    patience: float,
    file: Floats,
    last_answers: Floats,
    last_peers: Floats,
    room: Room,
) -> None:
    for k in range(len(benched)):
        for i in range(benched.shape[1]):
            benched[k, i] = benched[run.origin[k], i] or (run.serve[k] and file[_BENCHED, i] > 0)
        if run.step[k] == Step.SERVED:
            answered = _compare(run.answers[k], room)
            if answered >= 3:
                _observe(run.answers[k], file, last_answers, last_peers, room)
                _judge(file, run.at[k], binary, patience, answered, room)
        elif run.teach[k] and run.weight[k] > 0:
            _hear_appeals(run.answers[k], run.label[k], benched[k], binary, file, room)
