"""Sums of products of the experts' errors, Σ e eᵀ. The squared error of any fixed blend w is wᵀSw.

They are symmetric, so only the lower triangle is kept, row by row.
"""

import numpy as np

from reweigh.experts.learning.compiled import routine
from reweigh.experts.learning.steps import Floats, Ints


def triangle(experts: int) -> int:
    return experts * (experts + 1) // 2


def refit(moments: Floats, source: Ints, stand_in: Floats) -> Floats:
    """Fit moments to other experts. A newcomer is given the past of the blend `stand_in`, so only its future counts."""
    former = stand_in.shape[-1]
    rows, columns = np.tril_indices(former)
    square = np.empty((*moments.shape[:-1], former, former))
    square[..., rows, columns] = square[..., columns, rows] = moments
    change = np.where(source[:, None] >= 0, np.eye(former)[source], stand_in[..., None, :])
    rows, columns = np.tril_indices(len(source))
    return np.ascontiguousarray((change @ square @ change.swapaxes(-1, -2))[..., rows, columns])


def refit_weights(weights: Floats, source: Ints) -> Floats:
    """A newcomer has no weight until labels speak for it, unless nobody else has any."""
    kept = np.where(source >= 0, weights[..., source], 0.0)
    kept = kept + (kept.sum(axis=-1, keepdims=True) == 0)
    return np.ascontiguousarray(kept / kept.sum(axis=-1, keepdims=True))


@routine
def multiply(answers: Floats, stand_in: Floats, label: Floats, errors: Floats, products: Floats) -> None:
    """Fill `products` with one event's e eᵀ. An expert that sleeps is taken to have answered `stand_in`."""
    experts, width = answers.shape
    for d in range(width):
        for i in range(experts):
            errors[i] = (stand_in[d] if np.isnan(answers[i, 0]) else answers[i, d]) - label[d]
        cell = 0
        for i in range(experts):
            for j in range(i + 1):
                products[cell] = errors[i] * errors[j] + (products[cell] if d else 0.0)
                cell += 1


@routine
def unfold(moments: Floats, square: Floats) -> None:
    cell = 0
    for i in range(len(square)):
        for j in range(i + 1):
            square[i, j] = square[j, i] = moments[cell]
            cell += 1
