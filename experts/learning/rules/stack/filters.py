"""Bayesian regression, one label at a time: a Kalman filter whose state is the coefficients, θ ~ N(mean, P).

For features x, let s = θ·x be the score and v = xᵀPx its variance. A label gives a slope g and a curvature h, and

    mean ← mean + g · Px        P ← P − h · Px (Px)ᵀ

    classes   g = κ (y − p), h = κ² p (1 − p), with p = σ(κs) and κ = (1 + πv/8)^−½ (MacKay, 1992)
    numbers   g = (y − s) / (r + v), h = 1 / (r + v). The noise r is 1, or more for a surprising label, as under a
              Student t with 4 degrees of freedom. So an absurd label teaches next to nothing.

Then a share of the prior returns, and the mean moves towards an anchor, which lets
 the coefficients drift (West and Harrison, 1997, chapter 6).
"""

from typing import NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import routine
from reweigh.experts.learning.rules.stack.features import expit
from reweigh.experts.learning.steps import Floats

_DEGREES = 4.0
_LONGEST_MOVE = 2.0
"""However unsure the filter is, one label moves its own event's log-odds no further than this."""


class Observation(NamedTuple):
    """offset + θ·features should give this label. A negative weight takes such a label back; 0 only drifts."""

    features: Floats
    offset: float
    label: float
    weight: float
    numeric: bool


@routine
def _class_step(score: float, variance: float, label: float, weight: float) -> tuple[float, float, float]:
    """Return g, h and how informative the label was. A heavy label is taken in pieces, as one step would overshoot."""
    pieces = int(np.ceil(weight))
    slope, curvature, left, informative = 0.0, 0.0, 1.0, 0.0
    for _ in range(pieces):
        kappa = 1 / np.sqrt(1 + np.pi / 8 * variance * left)
        p = expit(kappa * (score + slope * variance))
        slope += left * weight / pieces * kappa * (label - p)
        curvature += left**2 * weight / pieces * kappa**2 * p * (1 - p)
        left, informative = 1 - curvature * variance, 4 * p * (1 - p)
    taken = min(_LONGEST_MOVE * pieces / abs(slope * variance), 1.0)
    return taken * slope, taken * curvature, informative


@routine
def _number_step(score: float, variance: float, label: float, weight: float) -> tuple[float, float, float]:
    error = label - score
    noise = max(1.0, (_DEGREES + error**2 / (1 + variance)) / (_DEGREES + 1)) / weight
    return error / (noise + variance), 1 / (noise + variance), 1.0


@routine
def update(
    mean: Floats,
    covariance: Floats,
    observed: Observation,
    drift: float,
    anchor: Floats,
    prior_variance: Floats,
    gain: Floats,
) -> None:
    features, label, weight = observed.features, observed.label, observed.weight
    size, score, variance, at_most = len(mean), observed.offset, 0.0, 0.0
    for a in range(size):
        gain[a] = 0.0
    for a in range(size):
        feature = features[a]
        for b in range(size):
            gain[b] += covariance[a, b] * feature
    for a in range(size):
        variance += gain[a] * features[a]
        score += mean[a] * features[a]
        at_most += prior_variance[a] * features[a] ** 2
    if not variance > 0:
        return
    if weight == 0:
        slope, curvature, informative = 0.0, 0.0, 1.0
    elif observed.numeric:
        slope, curvature, informative = _number_step(score, variance, label, abs(weight))
    else:
        slope, curvature, informative = _class_step(score, variance, label, abs(weight))
    renewal = drift * informative
    if weight < 0:
        # The inverse of the step, held back where it would leave the filter less sure than its prior.
        leverage = min(curvature * variance, 0.25)
        growth = 1 / (1 - 2 * leverage)
        slope, renewal = -slope * growth, 0.0
        curvature = -min(leverage * growth, max(at_most / variance - 1, 0.0)) / variance
    keep, kept_curvature = np.sqrt(1 - renewal), (1 - renewal) * curvature
    for a in range(size):
        own = gain[a]
        mean[a] = anchor[a] + keep * (mean[a] + slope * own - anchor[a])
        for b in range(size):
            covariance[a, b] = (1 - renewal) * covariance[a, b] - kept_curvature * (own * gain[b])
        covariance[a, a] += renewal * prior_variance[a]
