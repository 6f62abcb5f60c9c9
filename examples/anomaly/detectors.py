from collections import deque
from statistics import median


class Jump:
    """How far a reading is from the last few. It has a memory, so each worker sees only its share of the events."""

    def __init__(self, field: str) -> None:
        self.field = field
        self.recent: deque[float] = deque(maxlen=9)

    def predict(self, x: dict) -> float:
        self.recent.append(x[self.field])
        return abs(x[self.field] - median(self.recent))


heat = Jump("heat")
