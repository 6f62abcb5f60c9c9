"""The guard benches an expert that suddenly stops resembling its peers, which it can see before any label comes.

Each served event adds to or takes from four scores per expert, each a cumulative sum that sounds at 1:

    far      its distance from the median of the others is many times its usual one, and theirs is not
    adrift   that distance is several times its median one on most events, though never huge
    astray   it used to rise and fall with that median, and no longer does
    stuck    it repeats one answer while that median moves, far longer than it ever has

An expert is odd from when one sounds until all have died down. What is usual for it stands still meanwhile.
"""

import numpy as np

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.guard.peers import Peers, compare, unrest_among
from reweigh.experts.learning.rules.member import Flags, Ints, Run
from reweigh.experts.learning.steps import Floats, Step
from reweigh.experts.learning.stored import State, carry
from reweigh.experts.task import Task

WARM_UP = 1000
"""Events that an expert must answer, beside two peers or more, before it is judged."""
APPEAL_LABELS = 100
SYMPTOMS = (
    "is far from the other experts",
    "keeps further from the other experts than it used to",
    "has stopped moving with the other experts",
    "repeats one answer",
)

_MEMORY = 20_000
_FAR_EVIDENCE = 30.0
_ADRIFT_EVIDENCE = 50.0
_ASTRAY_EVIDENCE = 80.0
_STUCK_EVIDENCE = 30.0
_CEILING = 1.5
_LIVELY = 0.2
"""An expert is lively if its answer changes on this share of events."""
_SLACK = 0.02
"""A probability's reach is at least this: 0.001 where it used to be 0.0001 is no fault."""

# `file` has a column per expert. Its rows are the four scores, what is usual for the expert, how it behaves just now,
# and its present episode of oddness. All but the last are cleared when a new normal is accepted.
_FAR, _ADRIFT, _ASTRAY, _STUCK = range(4)
_SEEN, _REACH, _GAP, _MOVES, _CONCORD, _VARIETY, _LONGEST, _EPISODES = range(4, 12)
_REPEATS, _EXCESS, _ABOVE = range(12, 15)
_ODD, _ODD_SINCE, _ALARMED, _BENCHED, _APPEALS, _POSITIVES, _LEAD, _BENCHINGS = range(15, 23)


class Guard:
    def __init__(self, task: Task, experts: int, patience: float) -> None:
        self._binary = task.kind == "binary"
        self._patience = patience
        self._peers = Peers(np.empty(experts), np.empty((task.width, experts)), np.empty(experts))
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
        _watch(run, benched, self._binary, self._patience, self._peers, *self.state.values())

    def release(self, expert: int) -> None:
        """Accept how it behaves now as its normal."""
        self.state["file"][:_BENCHINGS, expert] = 0

    def adopt(self, state: State, source: Ints) -> None:
        for name, array in self.state.items():
            carry(state[name], array, source)
        if len(source) != state["file"].shape[1] or (source < 0).any():
            # With other peers the usual figures no longer hold. A benched expert keeps its own, to be let back by.
            self.state["file"][:_BENCHINGS, ~self.benched] = 0


@routine
def _observe(
    answers: Floats, slack: float, file: Floats, last_answers: Floats, last_peers: Floats, peers: Peers
) -> None:
    experts, width = answers.shape
    unrest = 0.0
    for i in range(experts):
        if np.isnan(answers[i, 0]):
            continue
        together, repeated, moved = 0.0, True, False
        for d in range(width):
            own, theirs = answers[i, d] - last_answers[d, i], peers.median[d, i] - last_peers[d, i]
            together += own * theirs
            repeated &= own == 0
            moved |= abs(theirs) > 0
            last_answers[d, i], last_peers[d, i] = answers[i, d], peers.median[d, i]
        concord = (together > 0) - (together < 0)
        if file[_SEEN, i] < WARM_UP or not (repeated or file[_BENCHED, i]):
            file[_LONGEST, i] = max(file[_LONGEST, i], file[_REPEATS, i])
        file[_REPEATS, i] = file[_REPEATS, i] + moved if repeated else 0.0
        file[_ABOVE, i] = answers[i, 0] - peers.median[0, i]
        file[_EXCESS, i] += 0.03 * (file[_ABOVE, i] - file[_EXCESS, i])

        if file[_SEEN, i] >= WARM_UP:
            # A detector that seldom speaks is at no fault in keeping quiet.
            quiet = repeated and file[_VARIETY, i] < _LIVELY and file[_ABOVE, i] <= 0
            reach, gap = max(file[_REACH, i], slack), max(file[_GAP, i], slack)
            distance = peers.distance[i] if reach > 0 and not quiet else 0.0
            if distance > min(2 * reach, 4 * gap):
                unrest = unrest or unrest_among(file[_GAP], slack, peers)
                distance /= unrest
            # Any model is now and then sure and wrong, so no probability counts as further than this.
            ratio = min(distance / reach, 7.0) if slack else distance / reach
            _weigh_evidence(file, i, ratio, distance > 4 * gap, moved, concord)
        if not file[_ODD, i]:
            _learn_usual(file, i, peers.distance[i], moved, concord, repeated)


@routine
def _weigh_evidence(file: Floats, i: int, ratio: float, adrift: bool, moved: bool, concord: int) -> None:
    """`ratio` is the distance in reaches. An expert that keeps turning odd and recovering needs more evidence."""
    tolerance = 1 + file[_EPISODES, i]
    evidence = (min(np.log2(ratio) ** 3 / 2, _FAR_EVIDENCE / 2 + 1) if ratio > 2 else 0.0) - 0.5
    file[_FAR, i] = min(max(file[_FAR, i] + evidence / (_FAR_EVIDENCE * tolerance), 0.0), _CEILING)
    file[_ADRIFT, i] = min(max(file[_ADRIFT, i] + (adrift - 0.6) / (_ADRIFT_EVIDENCE * tolerance), 0.0), _CEILING)
    if moved:
        evidence = 0.4 * file[_CONCORD, i] - concord if file[_CONCORD, i] > 0.4 else -1.0
        file[_ASTRAY, i] = min(max(file[_ASTRAY, i] + evidence / (_ASTRAY_EVIDENCE * tolerance), 0.0), _CEILING)
    repeats = file[_REPEATS, i] if file[_VARIETY, i] >= _LIVELY else 0.0
    file[_STUCK, i] = repeats / (_STUCK_EVIDENCE * tolerance + 4 * file[_LONGEST, i])


@routine
def _learn_usual(file: Floats, i: int, distance: float, moved: bool, concord: int, repeated: bool) -> None:
    file[_SEEN, i] += 1
    file[_EPISODES, i] *= 1 - 1 / _MEMORY
    if distance > 0:  # The reach tracks its 95th percentile and the gap its median, by small multiplicative steps.
        reach, gap, pace = file[_REACH, i], file[_GAP, i], max(20 / (file[_SEEN, i] + 2), 0.005)
        file[_REACH, i] = reach * (1 + pace if distance > reach else 1 / (1 + pace / 19)) if reach else distance
        file[_GAP, i] = gap * (1 + pace / 4 if distance > gap else 1 / (1 + pace / 4)) if gap else distance
    if moved:
        file[_MOVES, i] = min(file[_MOVES, i] + 1, _MEMORY)
        file[_CONCORD, i] += (concord - file[_CONCORD, i]) / file[_MOVES, i]
        file[_VARIETY, i] += (1 - repeated - file[_VARIETY, i]) / file[_MOVES, i]


@routine
def _judge(file: Floats, now: float, binary: bool, patience: float, answered: int, peers: Peers) -> None:
    odd = 0
    for i in range(file.shape[1]):
        loudest = _loudest(file, i)
        if loudest >= 1 and not file[_ODD, i]:
            for symptom in range(len(SYMPTOMS)):
                if file[symptom, i] == loudest:
                    file[_ODD, i] = 1 + symptom
            file[_ODD_SINCE, i], file[_ALARMED, i] = now, binary and max(file[_EXCESS, i], file[_ABOVE, i]) > 0
        elif file[_ODD, i] and loudest < 0.1:
            file[_EPISODES, i] = min(2 * file[_EPISODES, i] + 1, 15.0)
            for row in range(_ODD, _BENCHINGS):
                file[row, i] = 0.0
        odd += file[_ODD, i] > 0 and not np.isnan(peers.distance[i])
    if odd == 0:
        return
    for i in range(file.shape[1]):
        if not file[_ODD, i] or np.isnan(peers.distance[i]):
            continue
        if 2 * odd >= answered:  # When most look odd, it is the world that changed.
            if not file[_BENCHED, i]:
                _forget(file, i)
            continue
        waiting = file[_ALARMED, i] > 0 and 0 < patience > now - file[_ODD_SINCE, i]
        if _loudest(file, i) >= 1 and not file[_BENCHED, i] and not waiting:
            file[_BENCHED, i] = 1
            file[_BENCHINGS, i] += 1


@routine
def _loudest(file: Floats, expert: int) -> float:
    return max(file[_FAR, expert], file[_ADRIFT, expert], file[_ASTRAY, expert], file[_STUCK, expert])


@routine
def _forget(file: Floats, expert: int) -> None:
    for row in range(_BENCHINGS):
        file[row, expert] = 0.0


@routine
def _hear_appeals(answers: Floats, label: Floats, benched: Flags, binary: bool, file: Floats, peers: Peers) -> None:
    """Let an expert back if labels from its time on the bench show that it beat its peers' median."""
    for i in range(len(answers)):
        if not (benched[i] and file[_BENCHED, i]) or np.isnan(answers[i, 0]) or compare(answers, peers) < 3:
            continue
        for d in range(len(label)):
            file[_LEAD, i] += (peers.median[d, i] - label[d]) ** 2 - (answers[i, d] - label[d]) ** 2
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
    peers: Peers,
    file: Floats,
    last_answers: Floats,
    last_peers: Floats,
) -> None:
    for k in range(len(benched)):
        for i in range(benched.shape[1]):
            benched[k, i] = benched[run.origin[k], i] or (run.serve[k] and file[_BENCHED, i] > 0)
        if run.step[k] == Step.SERVED:
            answered = compare(run.answers[k], peers)
            if answered >= 3:
                _observe(run.answers[k], _SLACK if binary else 0.0, file, last_answers, last_peers, peers)
                _judge(file, run.at[k], binary, patience, answered, peers)
        elif run.teach[k] and run.weight[k] > 0:
            _hear_appeals(run.answers[k], run.label[k], benched[k], binary, file, peers)
