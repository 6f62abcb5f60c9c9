"""Folding the `outcomes` log into the learner's state. The same log always gives the same state."""

from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct
from msgspec.structs import astuple

from reweigh.experts.formats import Format
from reweigh.experts.learning.learner import Learner
from reweigh.experts.tally import Tally
from reweigh.streams.config import Config
from reweigh.streams.core.topics.chunks import ChunkAssembler
from reweigh.streams.core.topics.outcomes import OUTCOME, Order, Outcome, Outcomes, RollBack, Seed, to_columns


class Snapshot(Struct, array_like=True):
    """Holds its own offset, so any snapshot plus the rest of the log gives the same result."""

    offset: int
    learner: bytes
    tallies: dict[int, Tally]
    chunks: ChunkAssembler


SNAPSHOT = Format[Snapshot]("a snapshot in the weights topic", b"rwS", Snapshot)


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


class LearnerState:
    def __init__(self, config: Config, snapshot: bytes | None = None) -> None:
        self.learner = new_learner(config)
        self.offset = 0
        """The next offset of `outcomes` to fold."""
        self._tallies: dict[int, Tally] = {}
        self._chunks = ChunkAssembler()
        if snapshot:
            stored = SNAPSHOT.decode(snapshot)
            self.learner.load(stored.learner)
            self.offset, self._tallies, self._chunks = stored.offset, stored.tallies, stored.chunks

    @property
    def tally(self) -> Tally:
        return Tally(*map(sum, zip(*map(astuple, self._tallies.values()), strict=True)))

    def snapshot(self) -> bytes:
        return SNAPSHOT.encode(Snapshot(self.offset, self.learner.dump(), self._tallies, self._chunks))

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
            case RollBack(chunk) if snapshot := self._chunks.add(chunk):
                self.learner.roll_back(SNAPSHOT.decode(snapshot).learner)
            case Seed(chunk) if (state := self._chunks.add(chunk)) and not self.learner.version:
                self.learner.load(state)


def _layout(record: Outcome) -> bytes | None:
    return record.layout if isinstance(record, Outcomes) else None
