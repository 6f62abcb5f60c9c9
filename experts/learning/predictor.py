"""What workers serve with: the learner's weights at one version, small and immutable."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from reweigh.experts.errors import StateError
from reweigh.experts.formats import Format
from reweigh.experts.learning import receipts
from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.receipts import BENCHED, Layout, pick
from reweigh.experts.learning.rules.member import FLOOR, Flags, Ints, blend
from reweigh.experts.learning.rules.rule import Published
from reweigh.experts.learning.segments import Hashes, Segments
from reweigh.experts.learning.steps import Events, Floats, Receipts
from reweigh.experts.learning.stored import places
from reweigh.experts.task import Task

LARGEST = 1e40
"""Rules see answers and labels cut to this size, so that their fourth powers stay finite."""


@dataclass(frozen=True)
class Served:
    prediction: Floats
    """Shape (events, width); NaN if no expert that may have weight answered."""
    weights: Floats
    """Shape (events, experts)."""
    benched: Flags
    """Shape (events, experts)."""
    receipts: Receipts
    lower: Floats | None = None
    """Shape (events, width), if the rule gives intervals; NaN until labels allow one."""
    upper: Floats | None = None
    decision: Ints | None = None
    """If the config has decisions: each event's place among them, most severe first, or -1 for none."""


class Edition(Struct):
    version: int
    task: Task
    experts: tuple[str, ...]
    """Those that the rule weighs: no shadows."""
    context_fields: tuple[str, ...]
    rule: Published
    segments: Hashes
    benched: tuple[str, ...]
    pinned: dict[str, float]


EDITION = Format[Edition]("the published predictor", b"rwE", Edition, first_named=b"weights")


class Predictor:
    """An edition fitted by name to a reader's experts. One that it does not know gets weight only as a last resort."""

    def __init__(
        self, edition: Edition, experts: Sequence[str], shadows: Sequence[str], context_fields: Sequence[str]
    ) -> None:
        self.version = edition.version
        self._edition = edition
        self._layout = Layout(tuple(experts), tuple(edition.rule.members), tuple(context_fields), edition.task.width)
        self._columns = places(edition.experts, tuple(experts))
        self._context = places(edition.context_fields, tuple(context_fields))
        self._segments = Segments(edition.segments, 0)
        self._shadow = np.array([name in shadows for name in experts])
        self._benched = np.array([name in edition.benched for name in experts])
        self._pinned = np.array([edition.pinned.get(name, 0.0) for name in experts], dtype=np.float64)

    def dump(self) -> bytes:
        return EDITION.encode(self._edition)

    @classmethod
    def load(
        cls,
        data: bytes,
        task: Task,
        experts: Sequence[str],
        shadows: Sequence[str] = (),
        context_fields: Sequence[str] = (),
    ) -> "Predictor":
        edition = EDITION.decode(data)
        require_task(edition.task, task)
        return cls(edition, experts, shadows, context_fields)

    def serve(self, events: Events) -> Served:
        benched = np.repeat(self._benched[None], len(events.segment), axis=0)
        answers = awake(events.answers, benched | self._shadow, self._columns)
        context = pick(events.context, self._context) if len(self._context) else events.context
        proposed, said = self._edition.rule.serve(answers, self._segments.find(events.segment), context)
        return self.finish(events, benched, proposed, said, self.version)

    def finish(self, events: Events, benched: Flags, proposed: Floats, said: Floats, version: object) -> Served:
        """Turn the rule's proposal into predictions and receipts. A replay brings its own proposals."""
        count, experts, width = events.answers.shape
        weights, prediction = np.empty((count, experts)), np.empty((count, width))
        answers = awake(events.answers, benched | self._shadow, np.arange(experts), np.inf)
        _finish(proposed, self._columns, self._pinned, answers, weights, prediction)
        written = receipts.write(
            self._layout,
            events,
            version=version,
            prediction=prediction,
            said=said.transpose(1, 0, 2),
            weights=np.where(benched, BENCHED, weights),
        )
        return Served(prediction, weights, benched, written)


def require_task(stored: Task, task: Task) -> None:
    if stored != task:
        raise StateError(f"the stored state is for {stored}, not {task}; restore the old task, or use a new name")


def awake(answers: Floats, asleep: Flags, columns: Ints, largest: float = LARGEST) -> Floats:
    """Return these columns of the answers, with NaN for sleepers and for column -1."""
    chosen = np.empty((len(answers), len(columns), answers.shape[2]))
    _awake(np.require(answers, np.float64, ["C", "A", "W"]), asleep, columns, largest, chosen)
    return chosen


@kernel
def _awake(answers: Floats, asleep: Flags, columns: Ints, largest: float, out: Floats) -> None:
    count, experts, width = out.shape
    for i in range(experts):
        column = max(columns[i], 0)
        for d in range(width):
            for k in range(count):
                answer = answers[k, column, d]
                sleeps = (columns[i] < 0) | asleep[k, column] | (not np.isfinite(answer))
                out[k, i, d] = np.nan if sleeps else min(max(answer, -largest), largest)
    for k in range(count if width > 1 else 0):
        for i in range(experts):
            for d in range(width):
                if np.isnan(out[k, i, d]):
                    for other in range(width):
                        out[k, i, other] = np.nan
                    break


@kernel
def _finish(
    proposed: Floats,
    columns: Ints,
    pinned: Floats,
    answers: Floats,
    weights: Floats,
    prediction: Floats,
) -> None:
    """Use the first that gives an awake expert weight: the pinned weights, the rule's, or equal ones."""
    for k in range(len(answers)):
        row = weights[k]
        blend(pinned, answers[k], row, prediction[k])
        if not np.isnan(prediction[k, 0]):
            continue
        for i in range(len(columns)):
            if columns[i] >= 0:
                row[columns[i]] = proposed[k, i] if proposed[k, i] > 1e100 * FLOOR else 0.0
        blend(row, answers[k], row, prediction[k])
        if np.isnan(prediction[k, 0]):
            for i in range(len(row)):
                row[i] = 1.0
            blend(row, answers[k], row, prediction[k])
