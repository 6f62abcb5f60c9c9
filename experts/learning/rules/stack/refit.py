"""Fits what the stack has learned to other experts.

The median moves when experts come or go, so its part in the score first passes to the experts that usually make it.
A newcomer's coefficients start at 0. A retired expert's pass to those that predict its answers best, where that is
known, and otherwise to the median. The filters regain part of their prior's doubt, as the best coefficients have moved.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.rules.stack.model import FeatureBlocks, Model, empty_model, prior_variances
from reweigh.experts.learning.rules.stack.online import Beliefs
from reweigh.experts.learning.rules.stack.sample import Sample, empty_sample
from reweigh.experts.learning.rules.stack.sleepers import Moments, regress
from reweigh.experts.learning.steps import Floats, Ints
from reweigh.experts.learning.stored import ExpertMap

_DOUBT = 0.1


class Refit:
    def __init__(
        self, experts: ExpertMap, old: FeatureBlocks, new: FeatureBlocks, moments: Moments, median_share: Floats
    ) -> None:
        """`moments` are of the former experts' log-odds, or empty."""
        self._experts, self._old, self._new, self._share = experts, old, new, median_share
        self._source = self._feature_sources()
        self._transfer = np.zeros((new.size, old.size))
        """Maps former coefficients to present ones."""
        self._transfer[self._source >= 0, self._source[self._source >= 0]] = 1.0
        stay = np.flatnonzero(experts.source >= 0)
        if len(moments.mean) and len(stay) and new.gaps:
            intercepts, slopes = regress(moments, experts.source[stay])
            for gone in np.setdiff1d(np.arange(experts.former), experts.source):
                self._transfer[stay, gone] = self._transfer[new.tails + stay, old.tails + gone] = slopes[gone]
                self._transfer[new.gaps, gone] = intercepts[gone]
                self._transfer[new.centre, gone] = slopes[gone].sum() - 1

    def _feature_sources(self) -> Ints:
        old, new, source = self._old, self._new, np.full(self._new.size, -1)
        source[new.gaps : new.tails] = np.arange(old.gaps, old.tails)
        source[new.memories :] = np.arange(old.memories, old.size)
        if old.gaps and new.gaps:
            source[: new.gaps] = self._experts.source
            if not new.numeric:
                source[new.tails : new.memories] = np.where(source[: new.gaps] < 0, -1, old.tails + source[: new.gaps])
        return source

    def _coefficients(self, former: Floats, size: int) -> Floats:
        old, moved = self._old, former.copy()
        own, lead = former[..., : old.gaps].sum(axis=-1), former[..., old.lead : old.tails].sum(axis=-1)
        on_median = 1 + former[..., old.centre : old.lead].sum(axis=-1) - own - lead
        moved[..., : old.gaps] += np.multiply.outer(on_median, self._share[: old.gaps] / self._share.sum())
        return moved @ self._transfer[:size, : former.shape[-1]].T

    def model(self, old: Model, segments: int, filters: int) -> Model:
        """Keep at most this many rows of memories and of filters."""
        fresh = empty_model(self._new, len(self._experts.source), len(old.base_rate))
        for name in ("tolerance", "median_share", "variance"):
            self._experts.carry(getattr(old, name), getattr(fresh, name))
        fresh.median_share[self._experts.source < 0] = 0.0
        share = fresh.median_share + 1e-9
        if old.summary[0]["sampled"] and (self._experts.source < 0).any():
            old.summary["clock"] += -np.log2(_DOUBT)  # The events that the newcomer did not answer fade at once.
        return old._replace(
            slow=self._coefficients(old.slow, self._new.size),
            fast=self._coefficients(old.fast[:filters], self._new.size),
            plain=self._coefficients(old.plain[:filters], self._new.lead),
            known=old.known[:segments],
            memory=old.memory[:segments],
            tolerance=fresh.tolerance,
            median_share=share / share.sum(),
            variance=fresh.variance,
        )

    def beliefs(self, old: Beliefs, segments: int, filters: int) -> Beliefs:
        means = np.full(len(self._experts.source), np.nan)
        self._experts.carry(old.means, means)
        return old._replace(
            slow=self._covariance(old.slow, self._new.size),
            fast=self._covariance(old.fast[:filters], self._new.size),
            plain=self._covariance(old.plain[:filters], self._new.lead),
            counts=old.counts[:segments],
            strangers=old.strangers[:segments],
            means=means,
        )

    def _covariance(self, old: Floats, size: int) -> Floats:
        source = self._source[:size]
        kept = self._columns(self._columns(old, source).swapaxes(-1, -2), source)
        doubt = np.where(source < 0, 1.0, _DOUBT) * prior_variances(self._new)[:size]
        return np.ascontiguousarray((1 - _DOUBT) * kept + np.diag(doubt))

    def sample(self, old: Sample) -> Sample:
        """A newcomer is taken to have said the median."""
        new, source = self._new, self._source[: self._new.memories]
        size = int(old.progress[0]["size"])
        sample = empty_sample(new, size + 1)._replace(progress=old.progress, thresholds=old.thresholds)
        sample.keys[:size], sample.events[:size] = old.keys[:size], old.events[:size]
        sample.features[:size] = self._columns(old.features[:size], source)
        unknown_tails = new.tails + np.flatnonzero(source[new.tails :] < 0)
        sample.features[:, unknown_tails] = np.logaddexp(0, sample.features[:, [new.centre]])
        sample.prior_mean[:] = self._coefficients(old.prior_mean, new.memories)
        return sample

    @staticmethod
    def _columns(array: NDArray[Any], source: Ints) -> NDArray[Any]:
        return np.where(source >= 0, array[..., source], 0)
