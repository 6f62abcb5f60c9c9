"""What is being predicted."""

from dataclasses import dataclass
from typing import Literal

TaskKind = Literal["binary", "multiclass", "regression"]


@dataclass(frozen=True)
class Task:
    """Inside reweigh every answer, prediction and label is a vector of `width` numbers; a class label is one-hot."""

    kind: TaskKind
    classes: tuple[str, ...] = ()
    outputs: int = 1
    """The length of a regression's target. Above 1, users write answers and labels as lists."""

    @property
    def width(self) -> int:
        return len(self.classes) or self.outputs
