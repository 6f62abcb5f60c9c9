"""A member is one way of choosing the weights of a weighted mean. A `Mixture` makes a rule of one or several."""

from abc import ABC, abstractmethod
from typing import Annotated, NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.rules.rule import ExpertScores, Run
from reweigh.experts.learning.steps import Flags, Floats, Ints
from reweigh.experts.learning.stored import ExpertMap, State

FLOOR = 1e-200
"""Added to weights that may all be zero, so that whoever is awake then shares equally."""


class MemberOutput(NamedTuple):
    """What a member makes of each step's event."""

    weights: Floats
    """Shape (steps, experts)."""
    predictions: Floats
    """Shape (steps, width); NaN where the member sleeps."""


class PublishedWeights(NamedTuple):
    """What most members publish."""

    weights: Annotated[Floats, "experts"]


class Member(ABC):
    """Its state must not depend on how steps are cut into runs, nor on whether events are served on the way."""

    @property
    def kind(self) -> str:
        """See `StoredPart.kind`."""
        return type(self).__name__

    @abstractmethod
    def run(self, run: Run, out: MemberOutput) -> None:
        """Take the steps in order, learning where `run.teach`, and filling `out` through `blend` where `run.serve`.

        What this member predicted for the event of step k is `out.predictions[run.origin[k]]`, or NaN if it was
        asleep or not yet configured.
        """

    @abstractmethod
    def publish(self) -> State:
        """Return copies of what its rule's `propose` reads: usually `{"weights": (experts,)}`."""

    @abstractmethod
    def dump(self) -> State: ...

    @abstractmethod
    def load(self, state: State, experts: ExpertMap) -> None:
        """Check a stored state and take it over."""

    def expert_scores(self) -> ExpertScores | None:
        return None


@routine
def blend(weights: Floats, answers: Floats, shares: Floats, prediction: Floats) -> None:
    """Share one event among the experts that are awake, in proportion to `weights`. If none has any, predict NaN."""
    experts, width = answers.shape
    total = 0.0
    for i in range(experts):
        shares[i] = 0.0 if np.isnan(answers[i, 0]) else weights[i]
        total += shares[i]
    for d in range(width):
        prediction[d] = 0.0 if total > 0 else np.nan
    for i in range(experts):
        if shares[i] > 0:
            shares[i] /= total
            for d in range(width):
                prediction[d] += shares[i] * answers[i, d]


@routine
def blend_or_share(weights: Floats, answers: Floats, shares: Floats, prediction: Floats) -> None:
    """Like `blend`, but if no expert that is awake has any weight, they share equally."""
    for i in range(len(weights)):
        shares[i] = weights[i] + FLOOR
    blend(shares, answers, shares, prediction)


@kernel
def blend_rows(table: Floats, row: Ints, serve: Flags, answers: Floats, out: MemberOutput) -> None:
    """Blend each event k that is to be served with the weights `table[row[k]]`."""
    for k in range(len(row)):
        if serve[k]:
            blend(table[row[k]], answers[k], out.weights[k], out.predictions[k])


def serve_between(run: Run, history: Floats, out: MemberOutput) -> None:
    """Serve a run from `history`: the weights before its first label, then after each one."""
    blend_rows(np.ascontiguousarray(history), np.cumsum(run.teach), run.serve, run.answers, out)
