"""What the user says of a file's layout, and the refusal that asks them to say more."""

from dataclasses import dataclass
from pathlib import Path

from reweigh.experts.errors import UsageError


@dataclass(frozen=True)
class FileOptions:
    """The options that `replay`, `feed` and `init` share. The first six name columns."""

    id: str | None = None
    time: str | None = None
    segment: str | None = None
    label: str | None = None
    label_time: str | None = None
    label_weight: str | None = None
    labels: Path | None = None
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    long: tuple[str, str] | None = None
    missing: tuple[str, ...] = ()
    time_format: str | None = None
    delay_rows: int | None = None


class Ambiguous(UsageError):
    """A file could be read in several ways. Adding `options` to the command line chooses the likeliest."""

    def __init__(self, problem: str, *options: str) -> None:
        super().__init__(problem)
        self.options = options


def listed(names: list[str], most: int = 12) -> str:
    """Quote names for a message."""
    return ", ".join(repr(name[:60]) for name in names[:most]) + (", …" if len(names) > most else "")
