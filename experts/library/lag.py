"""How many labels may wait to be learned together.

Learning one label costs nearly as much as learning a hundred, so the library predicts from a slightly older state, as
the service does. It lets labels wait only while that hardly matters. When it learns a batch, it compares the old and
the new predictor on the latest events:

    mean (new - old)²  ≤  TOLERANCE × mean (label - prediction)²

The left side is more than the waiting added to the loss, as most labels waited for only part of the batch.
While this holds the lag doubles; else it is quartered.

A sudden change must not wait for the batch to end. So the labels' squared errors also feed a CUSUM (Page, 1954),
S ← max(0, S + error² − 2 × loss), and the batch ends as soon as S passes ALARM × loss.
"""

from msgspec import Struct

TOLERANCE = 0.03
ALARM = 8
CAP = 5
"""Among classes an error counts as this many losses at most, so that it takes three unforeseen frauds, not one."""
EXACT_LABELS = 100
"""These first labels never wait."""
_MEMORY = 500
_LABELS_PER_CHECK = 16


class Lag(Struct):
    labels: int = 0
    """How many may wait now."""
    learned: int = 0
    loss: float = 0.0
    """The mean squared error of about the latest `_MEMORY` labels."""
    checked_at: int = EXACT_LABELS
    surprise: float = 0.0

    def note_error(self, squared: float, among_classes: bool) -> None:
        if squared >= 0:  # it is NaN if the event had no prediction
            counted = min(squared, CAP * self.loss) if among_classes else squared
            self.surprise = max(self.surprise + counted - 2 * self.loss, 0.0)

    @property
    def is_alarmed(self) -> bool:
        return self.surprise > ALARM * self.loss

    def note_losses(self, count: int, total: float) -> None:
        self.learned += count
        self.loss += (total - count * self.loss) / max(min(self.learned, _MEMORY), count, 1)

    @property
    def is_due_a_check(self) -> bool:
        return self.learned >= self.checked_at + _LABELS_PER_CHECK or (self.labels > 0 and self.is_alarmed)

    def check(self, change: float, most: int) -> None:
        self.checked_at, self.surprise = self.learned, 0.0
        self.labels = min(2 * self.labels + 1, most) if change <= TOLERANCE * self.loss else self.labels // 4
