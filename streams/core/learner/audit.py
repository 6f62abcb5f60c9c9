"""Who sent each control, when and why."""

from msgspec import Struct

KEPT_CONTROLS = 50
LONGEST_REASON = 500


class ControlRecord(Struct, frozen=True):
    action: str
    """As on the command line, such as `bench forest`."""
    by: str
    """The sender's `user@host`, by their own word."""
    at: float
    """Epoch seconds, by the sender's clock."""
    reason: str | None = None

    def __str__(self) -> str:
        return f"{self.action}, by {self.by}" + (f": {self.reason}" if self.reason else "")
