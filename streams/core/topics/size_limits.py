"""Checking, before any event comes, that the largest row of each kind fits in its topic's records."""

from collections.abc import Mapping

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.predictor import Predictor
from reweigh.experts.learning.steps import Events
from reweigh.streams.config import Config
from reweigh.streams.core.codecs.predictions import echoes, render
from reweigh.streams.core.codecs.values import MAX_ECHO_BYTES, MAX_ID_BYTES
from reweigh.streams.core.intake.router import columns_of
from reweigh.streams.core.ledger.keyed_state import encode
from reweigh.streams.core.topics.outcomes import TALLY_BYTES

LONGEST_NUMBER = -1.2345678901234567e-100
MARGIN = 1024


def check_size_limits(config: Config, weights: Predictor, record_bytes: Mapping[str, int]) -> None:
    """A row that cannot be written would be tried again for ever, and stop its partition."""
    task, columns = config.target, columns_of(config)
    answers = np.full((1, len(columns.experts), task.width), LONGEST_NUMBER)
    context = np.zeros((1, len(columns.context)))
    receipts = weights.serve(Events(np.full_like(answers, 1 / task.width), np.zeros(1, np.uint64), context)).receipts
    echoed = echoes(["\0" * MAX_ID_BYTES], ["-" * MAX_ECHO_BYTES])  # JSON takes six bytes for a NUL
    (prediction,) = render(task, columns.experts, echoed, answers, answers[:, 0], answers[:, :, 0], 2**63)
    needs = {
        "predictions": MAX_ID_BYTES + len(prediction),
        "routed": len(encode(columns)) + MAX_ID_BYTES + len(echoed[0]) + answers.nbytes + context.nbytes,
        "outcomes": len(receipts.layout) + TALLY_BYTES + receipts.rows.nbytes + 8 * task.width,
    }
    for role, size in needs.items():
        if size + MARGIN > record_bytes[role]:
            raise UsageError(
                f"one event can take {size + MARGIN:,} bytes in the topic {config.topic(role)}, where a record may take"
                f" {record_bytes[role]:,}. Raise its max.message.bytes (up to 1 MB is used), or use fewer experts"
            )
