"""Whether the ensemble's gain is real: tests over blocks of time, and walk-forward folds.

Neighbouring events are alike, so testing event by event would find every difference significant. Blocks of
consecutive events are compared instead.
"""

from itertools import pairwise
from typing import Literal

import numpy as np
from msgspec import Struct
from scipy import stats

from reweigh.experts.learning.steps import Floats
from reweigh.streams.replay.measures import error_products, squared_error
from reweigh.streams.replay.scored import Scored, blend_among

BLOCKS = 30
FEWEST_BLOCKS = 8
SMALLEST_BLOCK = 5
DRAWS = 1000
LEVEL = 0.05
ROUNDING = 1e-9
FOLDS = 5

Verdict = Literal["better", "worse", "no clear difference", "too few labels"]


class Comparison(Struct):
    gain: float | None
    """The share of the rival's loss that the ensemble saves. None if the rival has no loss."""
    interval: tuple[float, float] | None
    """For the gain, at 95%, by the bootstrap over blocks."""
    p_value: float | None
    """Wilcoxon's signed-rank test on the blocks' differences, two-sided."""
    verdict: Verdict


class Fold(Struct):
    """A stretch of events, and what a team would have served there had it chosen from the labels known at its start."""

    start: float
    end: float
    events: int
    loss: float
    expert: str
    expert_loss: float
    blend_loss: float


def compare(ours: Floats, theirs: Floats) -> Comparison:
    """Compare two series of losses on the same events, oldest first."""
    total = theirs.sum()
    gain = float(1 - ours.sum() / total) if total else None
    blocks = min(BLOCKS, len(ours) // SMALLEST_BLOCK)
    if blocks < FEWEST_BLOCKS:
        return Comparison(gain, None, None, "too few labels")
    starts = np.arange(blocks) * len(ours) // blocks
    ours, theirs = np.add.reduceat(ours, starts), np.add.reduceat(theirs, starts)
    saved = np.where(np.isclose(ours, theirs, rtol=ROUNDING, atol=0), 0.0, theirs - ours)
    if not saved.any():
        return Comparison(0.0, (0.0, 0.0), 1.0, "no clear difference")
    p_value = float(stats.wilcoxon(saved[saved != 0]).pvalue)
    # Both sums are drawn from the same blocks. Draws in which the rival has no loss take the gain to be endless.
    draws = np.random.default_rng(0).integers(blocks, size=(DRAWS, blocks))
    gains = saved[draws].sum(axis=1) / np.maximum(theirs[draws].sum(axis=1), ROUNDING * (total or ours.sum()))
    low, high = np.quantile(gains, [LEVEL / 2, 1 - LEVEL / 2]).tolist()
    verdict: Verdict = "no clear difference"
    if p_value < LEVEL and low * high > 0:
        verdict = "better" if low > 0 else "worse"
    return Comparison(gain, (low, high) if total else None, p_value, verdict)


def walk_forward(scored: Scored, experts: list[str]) -> list[Fold]:
    """Cut the events into equal parts, and test on each but the first, with a training window that grows."""
    count = len(scored.time)
    if count < SMALLEST_BLOCK * (FOLDS + 1):
        return []
    folds = []
    products, trained = np.zeros((len(experts), len(experts))), np.zeros(count, dtype=bool)
    for first, last in pairwise(count * part // (FOLDS + 1) for part in range(1, FOLDS + 2)):
        fresh = np.flatnonzero(~trained[:first] & (scored.known_at[:first] <= scored.time[first]))
        trained[fresh] = True
        products += error_products(scored.answers[fresh], scored.truth[fresh], scored.weight[fresh])
        if not trained.any():
            continue
        test, best = slice(first, last), int(np.where(scored.contenders, products.diagonal(), np.inf).argmin())
        blended = np.einsum("e,ned->nd", blend_among(scored.contenders, products), scored.answers[test])
        ours, single, fixed = (
            float(np.average(squared_error(prediction, scored.truth[test]), weights=scored.weight[test]))
            for prediction in (scored.ensemble[test], scored.answers[test, best], blended)
        )
        start, end = float(scored.time[first]), float(scored.time[last - 1])
        folds.append(Fold(start, end, last - first, ours, experts[best], single, fixed))
    return folds
