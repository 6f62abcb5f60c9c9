"""One description for the fitted models of several libraries."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Categories = dict[int, list[Any]]
"""For each categorical feature, by its position, the categories in the order of their codes."""


@dataclass(frozen=True)
class Estimator:
    gives: Literal["probabilities", "values", "scores"]
    """A column for each class; a regression's target; or numbers on no known scale, higher for the later class."""
    predict: Callable[[Any], Any]
    """From a table of features to an array with a row for each event."""
    classes: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    """The features that it was fitted on, if it knows them."""
    feature_count: int | None = None
    categories: Categories = field(default_factory=dict)
    takes_frame: bool = False
    """Otherwise it takes a matrix of numbers, with a category as its code."""
