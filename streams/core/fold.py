"""Folding the `outcomes` log into the learner's state. The same log always gives the same state."""

from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct
from msgspec.structs import astuple

from reweigh.experts.learning.learner import Learner
from reweigh.streams.config import Config
from reweigh.streams.core.formats import Format, Jigsaw
from reweigh.streams.core.outcomes import OUTCOME, Order, Outcome, Outcomes, RollBack, Seed, to_columns
from reweigh.streams.core.status import Tally


class Snapshot(Struct, array_like=True):
    """Holds its own offset, so any snapshot plus the rest of the log gives the same result."""

    offset: int
    learner: bytes
    tallies: dict[int, Tally]
    pieces: Jigsaw


SNAPSHOT = Format[Snapshot]("a snapshot in the weights topic", b"rwS", 1, Snapshot)


def new_learner(config: Config) -> Learner:
    return Learner(
        config.target,
        list(config.experts),
        config.learner,
        shadows=config.shadows,
        silence=config.silence,
        ttl=config.labels.ttl,
        folder=config.folder,
    )


class Fold:
    def __init__(self, config: Config, snapshot: bytes | None = None) -> None:
        self.learner = new_learner(config)
        self.offset = 0
        """The next offset of `outcomes` to fold."""
        self._tallies: dict[int, Tally] = {}
        self._pieces = Jigsaw()
        if snapshot:
            stored = SNAPSHOT.decode(snapshot)
            self.learner.load(stored.learner)
            self.offset, self._tallies, self._pieces = stored.offset, stored.tallies, stored.pieces

    @property
    def tally(self) -> Tally:
        return Tally(*map(sum, zip(*map(astuple, self._tallies.values()), strict=True)))

    def snapshot(self) -> bytes:
        return SNAPSHOT.encode(Snapshot(self.offset, self.learner.dump(), self._tallies, self._pieces))

    def apply(self, values: Iterable[bytes | None], end: int) -> None:
        """Fold the values of the records from `offset` up to `end`."""
        for layout, run in groupby(self._without_tallies(map(OUTCOME.decode, values)), _layout):
            if layout:
                self.learner.learn(*to_columns([record for record in run if isinstance(record, Outcomes)]))
            else:
                for record in run:
                    self._obey(record)
        self.offset = end

    def _without_tallies(self, records: Iterable[Outcome]) -> Iterable[Outcome]:
        for record in records:
            if isinstance(record, Outcomes):
                self._tallies[record.partition] = record.tally
                if not record.step:
                    continue
            yield record

    def _obey(self, record: Outcome) -> None:
        match record:
            case Order(control):
                self.learner.control(control)
            case RollBack(piece) if snapshot := self._pieces.add(piece):
                self.learner.roll_back(SNAPSHOT.decode(snapshot).learner)
            case Seed(piece) if (state := self._pieces.add(piece)) and not self.learner.version:
                self.learner.load(state)


def _layout(record: Outcome) -> bytes | None:
    return record.layout if isinstance(record, Outcomes) else None
