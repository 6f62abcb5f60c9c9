"""What every part reads: a batch of outcomes, in order."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from reweigh.experts.learning.rules.rule import Run
from reweigh.experts.learning.steps import Flags, Floats


@dataclass(frozen=True)
class LabelledBatch:
    """Each part treats a row alike wherever the batch was cut, so the state is the same bit for bit."""

    answers: Floats
    """Shape (outcomes, experts, width); NaN where an expert sleeps."""
    label: Floats
    """Shape (outcomes, width)."""
    weight: Floats
    """The label's weight; negative to undo a label."""
    since: Floats
    """For an undo, how many labels have been learned since the one undone."""
    label_id: Floats
    """The same for a label and for its undoing."""
    discount: Floats
    """The delay discount, from 1 down to 0."""

    @classmethod
    def within(cls, run: Run, half_life: float | None) -> Self:
        rows = np.flatnonzero(run.teach)
        discount = np.exp2(-run.age[rows] / half_life) if half_life else np.ones(len(rows))
        answers = run.answers.take(rows, axis=0)
        return cls(answers, run.label[rows], run.weight[rows], run.since[rows], run.label_id[rows], discount)

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @cached_property
    def awake(self) -> Flags:
        return ~np.isnan(self.answers[:, :, 0])

    @cached_property
    def errors(self) -> Floats:
        return self.answers - self.label[:, None]

    def unweighted(self) -> Self:
        """For what does not depend on the label, and so not on its weight."""
        return replace(self, weight=np.sign(self.weight))


def mean_awake(values: Floats) -> Floats:
    """The mean along axis 1 of what is not NaN, keeping that axis; NaN if there is none."""
    known = ~np.isnan(values)
    count = known.sum(axis=1, keepdims=True)
    return np.where(known, values, 0.0).sum(axis=1, keepdims=True) / np.where(count, count, np.nan)
