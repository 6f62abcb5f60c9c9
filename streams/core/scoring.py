"""Scoring: a pure function of events and the published predictor. The ledger and `serve` both call it."""

from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.predictor import Predictor
from reweigh.experts.learning.steps import Events, Floats, Receipts
from reweigh.streams.config import Config
from reweigh.streams.core.columnar import Columnar
from reweigh.streams.core.rows import EventRows


class Predictions(Columnar):
    """Events with their predictions, in no output format yet."""

    events: EventRows
    prediction: Floats
    """Shape (events, width); NaN if nobody answered."""
    weights: Floats
    lower: Floats | None
    upper: Floats | None
    decision: NDArray[np.int64] | None
    version: int
    receipt_layout: bytes
    receipt_rows: NDArray[np.uint8]

    @property
    def receipts(self) -> Receipts:
        return Receipts(self.receipt_layout, self.receipt_rows)


def load_predictor(config: Config, published: bytes) -> Predictor:
    return Predictor.load(published, config.target, list(config.experts), config.shadows, config.learner.context_fields)


def score(predictor: Predictor, events: EventRows) -> Predictions:
    served = predictor.serve(Events(events.answers, events.segment, events.context, _draws(events.key)))
    return Predictions(
        events=events,
        prediction=served.prediction,
        weights=served.weights,
        lower=served.lower,
        upper=served.upper,
        decision=served.decision,
        version=predictor.version,
        receipt_layout=served.receipts.layout,
        receipt_rows=served.receipts.rows,
    )


def _draws(keys: list[bytes]) -> Floats:
    """A number in [0, 1) for each id, the same wherever it is scored. Multiplying mixes the checksum's bits."""
    checksums = np.fromiter(map(crc32, keys), np.uint64, len(keys))
    return (checksums * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(11)) / 2.0**53
