"""The learner: a pure function from steps and controls to weights, however they are cut into calls.

Steps pass through layers, each with its own state: the history (how old is the label being undone?), the feed (have
labels stalled?), the guard (who is benched?), the temper (is this outcome absurd?), the rule, and the scores.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from reweigh.experts.errors import UsageError
from reweigh.experts.formats import Format
from reweigh.experts.learning.controls import Bench, Control, Freeze, Pin, Release, Thaw
from reweigh.experts.learning.guard.guard import Guard
from reweigh.experts.learning.labels.damper import OutlierDamper
from reweigh.experts.learning.labels.history import History
from reweigh.experts.learning.labels.stall import StallDetector
from reweigh.experts.learning.measures.describe import describe_ensemble, describe_experts
from reweigh.experts.learning.measures.diagnostics import Diagnostics
from reweigh.experts.learning.measures.scores import Scores
from reweigh.experts.learning.predictor import LARGEST, Edition, Predictor, Served, awake, require_task
from reweigh.experts.learning.receipts import BENCHED, Layout, read
from reweigh.experts.learning.rules.member import IGNORED, Flags, Ints, Run
from reweigh.experts.learning.rules.registry import build_rule
from reweigh.experts.learning.rules.rule import Stored
from reweigh.experts.learning.segments import Hashes, Segments
from reweigh.experts.learning.settings import MAX_EXPERTS, LearnerSettings
from reweigh.experts.learning.steps import Events, Floats, Receipts, Step, Steps
from reweigh.experts.learning.stored import State, places
from reweigh.experts.task import Task

_NUMBERS_AT_ONCE = 100_000
"""Steps are taken in chunks with about this many answers, which stay in the processor's cache."""
_HEAVIEST = 1e20


class Snapshot(Struct):
    version: int
    task: Task
    experts: tuple[str, ...]
    weighed: tuple[str, ...]
    members: dict[str, Stored]
    segments: Hashes
    layers: dict[str, State]
    benched: list[str]
    pinned: dict[str, float]


LEARNER = Format[Snapshot]("the learner's state", b"rwL", Snapshot, first_named=b"learner")


class _Chunk(NamedTuple):
    """Some steps of a replay, after the rule has taken them."""

    start: int
    rows: Ints
    steps: Steps
    events: Events
    since: Floats
    asked: Ints
    """Which of them are SERVED."""
    proposed: Floats
    said: Floats
    """For those asked only."""


class Learner:
    def __init__(
        self,
        task: Task,
        experts: Sequence[str],
        settings: LearnerSettings,
        *,
        shadows: Sequence[str] = (),
        silence: str = "unknown",
        ttl: float = math.inf,
        folder: Path = Path(),
    ) -> None:
        self.task, self.experts, self.settings = task, tuple(experts), settings
        self._shadows, self._silence, self._ttl, self._folder = tuple(shadows), silence, float(ttl), folder
        self._weighed = tuple(name for name in experts if name not in shadows)
        if len(self.experts) > MAX_EXPERTS:
            raise UsageError(f"experts: {len(self.experts)} is more than the limit of {MAX_EXPERTS}; use fewer")
        if not self._weighed:
            raise UsageError("experts: at least one must not be a shadow; remove `shadow = true` from one")
        self._columns = places(self._weighed, self.experts)
        self._chunk = max(_NUMBERS_AT_ONCE // (len(self.experts) * task.width), 64)
        self._start()

    def _start(self) -> None:
        self.version = 0
        self._rule = build_rule(self.task, self._weighed, self.settings, self._silence, self._folder)
        self._layout = Layout(self.experts, tuple(self._rule.members), self.settings.context_fields, self.task.width)
        self._segments = Segments(np.zeros(0, np.uint64))
        self._history = History()
        self._scores = Scores(np.array([name in self._weighed for name in self.experts]))
        self._feed = StallDetector()
        self._guard = Guard(self.task, len(self._weighed), self.settings.patience)
        self._temper = OutlierDamper()
        self._labels_failing = False
        self._benched: list[str] = []
        self._pinned: dict[str, float] = {}

    def _afresh(self) -> Self:
        spare = copy(self)
        spare._start()
        return spare

    def learn(self, steps: Steps, receipts: Receipts, labels_failing: bool = False) -> None:
        """Take steps with one receipt each, which any earlier config may have written.

        `labels_failing` says that labels are mostly rejected or match no event, so that silence means nothing.
        """
        self._labels_failing = labels_failing and self._silence == "negative"
        records = read(receipts, self._layout)
        for start in range(0, len(records), self._chunk):
            part = slice(start, start + self._chunk)
            chunk = records[part]
            events = Events(chunk["answers"], chunk["segment"], chunk["context"])
            some = _part(steps, part)
            said = np.array(chunk["said"].transpose(1, 0, 2), order="C")
            nothing = np.zeros(len(chunk), np.bool_)
            since = self._history.record(some, events.answers)
            self._teach(some, events, since, chunk["weights"] == BENCHED, said, nothing, np.arange(len(chunk)))
            self._score(some, events, since, chunk["prediction"])

    def replay(
        self, events: Events, steps: Steps, rows: Ints, progress: Callable[[int], object] | None = None
    ) -> Served:
        """Serve and learn with no lag: step k is about event `rows[k]`, and each SERVED uses all the steps before it.

        `progress` hears the number of steps taken, at least 200 times in a long replay. It may ask for `diagnostics`.
        """
        count, experts, width = events.answers.shape
        finisher = self.weights()
        blank = finisher.serve(_take(events, rows[:0])).receipts
        written = Receipts(blank.layout, np.zeros((count, blank.rows.shape[1]), np.uint8))
        benched = np.zeros((count, experts), np.bool_)
        served = Served(np.full((count, width), np.nan), np.zeros((count, experts)), benched, written)
        first_version = self.version
        size = min(self._chunk, max(len(rows) // 200, 16)) if progress else self._chunk
        for chunk in self._walk(events, steps, rows, benched, size):
            asked, new = chunk.asked, chunk.rows[chunk.asked]
            done = finisher.finish(
                _take(events, new),
                benched.take(new, axis=0),
                chunk.proposed.take(asked, axis=0),
                chunk.said,
                first_version + chunk.start + asked,
            )
            served.prediction[new], served.weights[new] = done.prediction, done.weights
            written.rows[new] = done.receipts.rows
            self._score(chunk.steps, chunk.events, chunk.since, served.prediction.take(chunk.rows, axis=0))
            if progress:
                progress(chunk.start + len(chunk.rows))
        return served

    def predictions(self, events: Events, steps: Steps, rows: Ints) -> Floats:
        """What a `replay` from no state would predict, at less cost. This learner is unchanged."""
        count, experts, width = events.answers.shape
        predictions = np.full((count, width), np.nan)
        for chunk in self._afresh()._walk(events, steps, rows, np.zeros((count, experts), np.bool_), self._chunk):
            predictions[chunk.rows[chunk.asked]] = chunk.said[-1]
        return predictions

    def _walk(self, events: Events, steps: Steps, rows: Ints, benched: Flags, size: int) -> Iterator[_Chunk]:
        """Teach and serve `size` steps at a time, noting in `benched` who was benched for each event."""
        count, _, width = events.answers.shape
        said = np.full((len(self._rule.members), count, width), np.nan)
        served_by = np.full(count, -1)
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            row, some = rows[part], _part(steps, part)
            these, serve = _take(events, row), some.step == Step.SERVED
            asked = np.flatnonzero(serve)
            new = row[asked]
            served_by[new] = start + asked
            origin = served_by[row] - start
            origin = np.where(origin >= 0, origin, np.arange(len(row)))
            since = self._history.record(some, these.answers)
            if self._benched:
                benched[new] = [name in self._benched for name in self.experts]
            saying, benching = said.take(row, axis=1), benched.take(row, axis=0)
            proposed = self._teach(some, these, since, benching, saying, serve, origin)
            said[:, new] = fresh = saying.take(asked, axis=1)
            if benching.any():
                benched[new] = benching[asked]
            yield _Chunk(start, row, some, these, since, asked, proposed, fresh)

    def _teach(
        self, steps: Steps, events: Events, since: Floats, benched: Flags, said: Floats, serve: Flags, origin: Ints
    ) -> Floats:
        """Run the guard and the rule. Where `serve`, fill in `benched` and `said`, and return the weights."""
        step, undone, settled = steps.step, steps.step == Step.UNDONE, steps.step == Step.SETTLED
        frozen = self._history.frozen
        passed_over = (frozen & (step != Step.SERVED)) | ((undone | settled) & self._history.within("frozen", steps.at))
        stalled = frozen | (self._feed.watch(steps) if self._silence == "negative" else np.zeros_like(serve))
        stalled |= self._labels_failing
        if self._silence == "negative" and not self._rule.on_arrival:
            teach = ((step == Step.SILENT) | settled) & ~stalled
        else:
            teach = (step == Step.LABELLED) | (step == Step.SILENT) | undone
        run = Run(
            serve=serve,
            teach=teach & ~passed_over & (steps.weight > 0),
            answers=awake(events.answers, np.zeros_like(benched), self._columns),
            label=steps.label,
            weight=np.where(undone, -steps.weight, steps.weight),
            since=since,
            age=np.where(settled, self._ttl, np.maximum(steps.at - steps.served_at, 0.0)),
            context=np.array(events.context, np.float64),
            slot=self._segments.admit(events.segment),
            origin=origin,
            step=np.where(passed_over | self._history.within("unserved", steps.served_at), np.uint8(IGNORED), step),
            at=steps.at,
            served_at=steps.served_at,
            stalled=stalled,
        )
        off = benched.take(self._columns, axis=1)
        if self.settings.guarded:
            self._guard.watch(run, off)
            benched[:, self._columns] = off
        if off.any():
            run.answers[off] = np.nan
        if self._rule.tempered:
            self._temper.apply(run)
        self.version += len(step)
        return self._rule.run(run, said)

    def _score(self, steps: Steps, events: Events, since: Floats, prediction: Floats) -> None:
        answers = awake(events.answers, np.zeros(events.answers.shape[:2], np.bool_), np.arange(len(self.experts)))
        self._scores.add(steps, since, answers, np.ascontiguousarray(prediction).clip(-LARGEST, LARGEST))

    def control(self, control: Control) -> None:
        """Obey an operator. Names that this config lacks change nothing: the log may be older than the config."""
        self.version += 1
        match control:
            case Freeze():
                self._history.freeze()
            case Thaw():
                self._history.thaw()
                self._pinned = {}
                if self._feed.stalled:
                    self._feed = StallDetector()
            case Pin(weights):
                usable = {name: w for name, w in weights.items() if name in self._weighed and 0 < w < math.inf}
                self._pinned = {name: w / max(usable.values()) for name, w in usable.items()} or self._pinned
            case Bench(expert) if expert in self.experts and expert not in self._benched:
                self._benched.append(expert)
            case Release(expert) if expert in self.experts:
                self._benched = [name for name in self._benched if name != expert]
                if expert in self._weighed:
                    self._guard.release(self._weighed.index(expert))

    def weights(self) -> Predictor:
        fields = self.settings.context_fields
        benched = (*self._benched, *compress(self._weighed, self._guard.benched))
        rule, segments = self._rule.publish(), self._segments.hashes
        edition = Edition(self.version, self.task, self._weighed, fields, rule, segments, benched, self._pinned)
        return Predictor(edition, self.experts, self._shadows, fields)

    def diagnostics(self) -> Diagnostics:
        context = np.full((1, len(self.settings.context_fields)), np.nan)
        typical = Events(np.zeros((1, len(self.experts), self.task.width)), np.zeros(1, np.uint64), context)
        weights = self.weights().serve(typical).weights[0]
        experts = describe_experts(self.experts, self._weighed, weights, self._scores, self._rule, self._guard)
        for name in self._benched:
            experts[name].benched = "by an operator"
        return Diagnostics(
            rule=self.settings.rule,
            version=self.version,
            experts=experts,
            segments=self._segments.count,
            frozen=self._history.frozen,
            pinned=bool(self._pinned),
            labels_stalled=self._feed.stalled or self._labels_failing,
            **describe_ensemble(experts, self._scores),
        )

    def warm_up(self) -> None:
        """Compile or load every kernel that this config needs, so that the first real batch does not wait for it."""
        spare = self._afresh()
        zeros, fields = np.zeros(2), len(self.settings.context_fields)
        events = Events(np.zeros((2, len(self.experts), self.task.width)), np.ones(2, np.uint64), np.zeros((2, fields)))
        step = np.array([Step.LABELLED, Step.SILENT], np.uint8)
        spare.learn(Steps(step, zeros, zeros, events.answers[:, 0], zeros + 1), spare.weights().serve(events).receipts)

    def dump(self) -> bytes:
        layers = {name: getattr(self, f"_{name}").state for name in ("history", "scores", "feed", "guard", "temper")}
        members, segments = self._rule.dump(), self._segments.hashes
        return LEARNER.encode(
            Snapshot(
                self.version,
                self.task,
                self.experts,
                self._weighed,
                members,
                segments,
                layers,
                self._benched,
                self._pinned,
            ),
        )

    def load(self, data: bytes) -> None:
        """Take over a stored state, fitted by name to this config's experts and rule."""
        snapshot = LEARNER.decode(data)
        require_task(snapshot.task, self.task)
        self._start()
        self.version = snapshot.version
        self._rule.adopt(snapshot.members, self._weighed, snapshot.weighed)
        self._segments = Segments(snapshot.segments)
        self._history.state = snapshot.layers["history"]
        self._temper.state = snapshot.layers["temper"]
        if self._silence == "negative":
            self._feed.state = snapshot.layers["feed"]
        if self.settings.guarded:
            self._guard.adopt(snapshot.layers["guard"], places(self._weighed, snapshot.weighed))
        self._scores.adopt(snapshot.layers["scores"], places(self.experts, snapshot.experts))
        self._benched = [name for name in snapshot.benched if name in self.experts]
        self._pinned = {name: w for name, w in snapshot.pinned.items() if name in self._weighed}

    def roll_back(self, data: bytes) -> None:
        """Forget what was learned after a stored state. The version rises, and operators' controls stay as they are."""
        version, history, benched, pinned = self.version, self._history, self._benched, self._pinned
        self.load(data)
        self._history.discard_until(history)
        self.version, self._benched, self._pinned = max(version, self.version) + 1, benched, pinned


def _take(events: Events, rows: Ints) -> Events:
    columns = {name: column for name, column in vars(events).items() if column is not None}
    return replace(events, **{name: column.take(rows, axis=0) for name, column in columns.items()})


def _part(steps: Steps, part: slice) -> Steps:
    """A copy of some steps, in the one form that the kernels are compiled for."""
    at, served_at, label, weight = (
        np.array(column[part], np.float64, order="C")
        for column in (steps.at, steps.served_at, steps.label, steps.weight)
    )
    step = np.array(steps.step[part], np.uint8)
    return Steps(step, at, served_at, label.clip(-LARGEST, LARGEST), weight.clip(0.0, _HEAVIEST))
