"""Fits the stack's model where only positives are reported, and late (after Chapelle, 2014).

An event of age a has been reported with probability (ρ F(a) − λ m) · σ(c + θ·features), where

    F   is the share of positives that are reported by that age. Each delay counts in inverse proportion to the number
        of events that are old enough to have shown it, so that young events do not make delays look short.
    ρ   is the share of positives whose delay is no longer than any seen so far. It is 1 once a ttl has ended.
    m   is the part of F that passed while no labels were being heard, and λ the share of those that never came.

θ and the log-odds of ρ are found together by Fisher scoring, under the same prior as the filters'. That prior holds the
score near the median answer where labels say nothing, as among events that are always declined. Ages are taken at the
latest label, so while none comes the model holds.
"""

from collections.abc import Callable

import numpy as np
from threadpoolctl import ThreadpoolController

from reweigh.experts.learning.rules.stack.model import FeatureBlocks, Model, prior_variances
from reweigh.experts.learning.rules.stack.sample import Sample
from reweigh.experts.learning.steps import Flags, Floats, Records

_HALF_LIFE = 1000
"""In positives, or one ttl if that is longer."""
_HALF_WIDE = 10
"""The reports at which the prior has half of its variance."""
_REACH_VARIANCE = 2.0
_CERTAIN = 30.0
"""The log-odds of ρ once it is known to be 1."""
_DISTURBED = 0.05
"""Events that missed more than this say nothing of the usual delays."""
_MOST_STEPS = 8
_CLOSE_ENOUGH = 0.5
"""In log-likelihood."""
_THREAD_POOLS = ThreadpoolController()


def fit(sample: Sample, model: Model, columns: FeatureBlocks, ttl: float) -> None:
    """Bring the model's coefficients, and what it says of the experts, up to date with the sample."""
    with _THREAD_POOLS.limit(limits=1, user_api="blas"):  # sums split among threads round otherwise on each machine
        _fit(sample, model, columns, ttl)


def _fit(sample: Sample, model: Model, columns: FeatureBlocks, ttl: float) -> None:
    progress, summary = sample.progress[0], model.summary[0]
    events, features = sample.events[: progress["size"]], sample.features[: progress["size"]].astype(np.float64)
    now, positive = progress["now"], ~np.isnan(events["delay"])
    if len(events):
        threshold = sample.thresholds[positive.astype(np.int64)]
        count = np.exp2(events["clock"] - summary["clock"] + np.maximum(threshold - events["importance"], 0.0))
        _share_missed(events, positive)
        undisturbed = count * np.where(events["missed"] > _DISTURBED, 1e-3, 1.0)
        reported_by = _delay_law(now - events["served_at"], events["delay"], undisturbed, positive)
        due = np.where(events["served_at"] <= progress["ripe"], 1.0, reported_by(now - events["served_at"]))
        if progress["dark"]:
            events["missed"] += np.maximum(due - reported_by(progress["fitted_at"] - events["served_at"]), 0.0)
        coefficients, centre = model.slow[: columns.memories], features[:, columns.centre]
        due = np.where(positive, 1.0, due) * _not_lost(events, due, count, _expit(centre + features @ coefficients))

        # While delays are still being seen that are nearly as long as the stream, longer ones are probably to come.
        settled = float(np.clip(reported_by((now - events["served_at"].min()) / 2), 0.3, 0.99))
        ripe = np.isfinite(progress["ripe"])
        reach = _CERTAIN if ripe else np.log(settled / (1 - settled))
        weight = count * events["weight"]
        # Heavy labels count for more than light ones, but not as more evidence than there is.
        weight /= max(np.average(events["weight"][positive], weights=count[positive]), 1.0) if positive.any() else 1.0
        used = positive | (due > 0)
        solution = _maximise(
            _Likelihood(features[used], centre[used], positive[used], due[used], weight[used]),
            start=np.append(coefficients, reach if ripe else progress["reach"]),
            prior_mean=np.append(sample.prior_mean, reach),
            prior_variance=np.append(
                _variances(columns, summary["evidence"] + progress["new_reports"]), _REACH_VARIANCE
            ),
        )
        coefficients[:], progress["reach"] = solution[:-1], solution[-1]
        _profile_experts(model, features[:, : columns.gaps], centre, count)
    if np.isfinite(progress["fitted_at"]):
        summary["clock"] += min((now - progress["fitted_at"]) / ttl, progress["new_reports"] / _HALF_LIFE)
    summary["evidence"] += progress["new_reports"]
    progress["fitted_at"], progress["dark"], progress["new_reports"], progress["new_endings"] = now, False, 0, 0


def _variances(columns: FeatureBlocks, reports: float) -> Floats:
    """The prior widens with the reports so far: one rare positive would otherwise decide which expert is right."""
    variances, reports = prior_variances(columns)[: columns.memories], max(reports, 1.0)
    shares = np.full(len(variances), reports**2 / (reports**2 + _HALF_WIDE**2))
    shares[columns.gaps : columns.centre] = reports**2 / (reports**2 + 2)  # the base rate shows sooner
    return variances * shares


def _share_missed(events: Records, positive: Flags) -> None:
    """A positive enters the sample when it is reported, so it takes `missed` from the events served beside it."""
    served_at, missed = events["served_at"][~positive], events["missed"][~positive]
    if missed.any():
        order = np.argsort(served_at, kind="stable")
        events["missed"][positive] = np.interp(events["served_at"][positive], served_at[order], missed[order])


def _expit(log_odds: Floats) -> Floats:
    chances: Floats = 1 / (1 + np.exp(-np.clip(log_odds, -2 * _CERTAIN, _CERTAIN)))
    return chances


def _delay_law(age: Floats, delay: Floats, count: Floats, positive: Flags) -> Callable[[Floats], Floats]:
    """Return F, which is 0 everywhere if no positive has been reported."""
    by_age, by_delay = np.argsort(age, kind="stable"), np.argsort(delay[positive], kind="stable")
    delays, older = delay[positive][by_delay], np.append(np.cumsum(count[by_age][::-1])[::-1], 0.0)
    # The longest delays rest on the few oldest events, and one of those must not rescale the whole law.
    exposed = np.maximum(older[np.searchsorted(age[by_age], delays)], older[0] / 10)
    shares = np.append(0.0, np.cumsum(count[positive][by_delay] / exposed))
    shares /= shares[-1] or 1.0
    return lambda ages: shares[np.searchsorted(delays, ages, side="right")]


def _not_lost(events: Records, due: Floats, count: Floats, chance: Floats) -> Floats:
    """Return 1 − λ m / F. λ is what the reports fall short of the last fit's `chance`, so late ones bring it to 0."""
    missed, expected = np.minimum(events["missed"], due), count * chance
    if not expected @ missed > 0:
        return np.ones(len(due))
    hit = events["missed"] > 0
    short = expected[hit] @ due[hit] - count[hit & ~np.isnan(events["delay"])].sum()
    kept: Floats = 1 - np.clip(short / (expected @ missed), 0.0, 0.999) * missed / np.maximum(due, 1e-300)
    return kept


class _Likelihood:
    """Of the reports, as a function of θ with the log-odds of ρ after it."""

    def __init__(self, features: Floats, centre: Floats, positive: Flags, due: Floats, weight: Floats) -> None:
        self._features, self._centre, self._positive, self._due, self._weight = features, centre, positive, due, weight

    def value(self, point: Floats) -> float:
        reported = _expit(point[-1]) * self._due * _expit(self._centre + self._features @ point[:-1])
        return float(self._weight @ np.log(np.where(self._positive, reported, 1 - reported)))

    def derivatives(self, point: Floats) -> tuple[Floats, Floats]:
        """The gradient, and the Fisher information."""
        chance, reach = _expit(self._centre + self._features @ point[:-1]), _expit(point[-1])
        reported = reach * self._due * chance
        odds = reported / (1 - reported)
        slopes = np.column_stack([self._features * (1 - chance)[:, None], np.full(len(chance), 1 - reach)])
        gradient = (self._weight * np.where(self._positive, 1.0, -odds)) @ slopes
        return gradient, (slopes.T * (self._weight * odds)) @ slopes


def _maximise(likelihood: _Likelihood, start: Floats, prior_mean: Floats, prior_variance: Floats) -> Floats:
    def posterior(point: Floats) -> float:
        return likelihood.value(point) - float((point - prior_mean) ** 2 @ (0.5 / prior_variance))

    point, best = start, posterior(start)
    for _ in range(_MOST_STEPS):
        gradient, information = likelihood.derivatives(point)
        gradient -= (point - prior_mean) / prior_variance
        information += np.diag(1 / prior_variance + 1e-12 * np.diag(information))
        step = np.linalg.solve(information, gradient)
        for size in 0.5 ** np.arange(12):
            if (value := posterior(point + size * step)) > best:
                point, best = point + size * step, value
                break
        else:
            break
        if gradient @ step / 2 < _CLOSE_ENOUGH:
            break
    return point


def _profile_experts(model: Model, gaps: Floats, centre: Floats, count: Floats) -> None:
    if not gaps.size:
        return
    share, log_odds = count / count.sum(), gaps + centre[:, None]
    nearest = abs(gaps) <= abs(gaps).min(axis=1, keepdims=True) * (1 + 1e-5)
    model.median_share[:] = (share / nearest.sum(axis=1)) @ nearest
    model.variance[:] = share @ (log_odds - share @ log_odds) ** 2
