"""Writing predictions as the JSON that users read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from reweigh.experts.learning.outcomes import Floats
from reweigh.experts.task import Task
from reweigh.streams.core.parcels import EventRow


def render(
    task: Task,
    experts: Sequence[str],
    rows: Sequence[EventRow],
    answers: Floats,
    predictions: Floats,
    weights: Floats,
    version: int,
) -> list[bytes]:
    values = []
    last, shown = None, None
    for row, said, prediction, used in zip(
        rows, _shown(task, answers), _shown(task, predictions), weights.tolist(), strict=True
    ):
        if used != last:  # most events of a batch share their weights
            last, shown = used, orjson.Fragment(orjson.dumps(dict(zip(experts, used, strict=True))))
        values.append(
            orjson.dumps(
                {
                    "id": row.id,
                    "time": row.time,
                    "prediction": prediction,
                    "experts": dict(zip(experts, said)),  # noqa: B905 (the keyword costs a tenth of this loop)
                    "weights": shown,
                    "version": version,
                }
            )
        )
    return values


def _shown(task: Task, vectors: Floats) -> list[Any]:
    """Turn the last axis into what users write: a number, a list, or probabilities by class. NaN ends as null."""
    if task.width == 1:
        return vectors[..., 0].tolist()
    flat = vectors.reshape(-1, task.width)
    shown = [
        None if asleep else dict(zip(task.classes, vector, strict=True)) if task.classes else vector
        for vector, asleep in zip(flat.tolist(), np.isnan(flat[:, 0]).tolist(), strict=True)
    ]
    if vectors.ndim == 2:
        return shown
    experts = vectors.shape[1]
    return [shown[start : start + experts] for start in range(0, len(shown), experts)]
