import random

import pytest

from reweigh.experts.errors import StateError
from reweigh.streams.core.fold import SNAPSHOT
from reweigh.streams.core.formats import Format, Jigsaw, Piece, cut
from reweigh.streams.core.outcomes import OUTCOME
from reweigh.streams.core.parcels import PARCEL
from reweigh.streams.core.published import PIECE, SERVING, Follower, Kept, Serving, entries, worth_keeping
from reweigh.streams.core.status import Status
from reweigh.streams.kafka import changelog
from reweigh.streams.store import POSITION, Position
from tests.streams.desk import Desk


def serving(desk, offset):
    status = Status(desk.fold.learner.diagnostics(), desk.fold.tally, offset, 0.0, [])
    return SERVING.encode(Serving(status, desk.fold.learner.weights().dump()))


@pytest.fixture(scope="module")
def desk():
    desk = Desk()
    desk.send("events", 100, {"id": 1, "a": 0.5, "b": 0.25}, b"{")
    return desk


@pytest.fixture(scope="module")
def samples(desk):
    return {
        PARCEL: desk.routed[0],
        OUTCOME: desk.outcomes[0],
        SNAPSHOT: desk.fold.snapshot(),
        SERVING: serving(desk, 1),
        PIECE: PIECE.encode(Piece(1, 0, 1, b"data")),
        changelog.CHANGES: changelog.CHANGES.encode(desk.changelog[0]),
        changelog.PIECE: changelog.PIECE.encode(Piece(1, 0, 1, b"data")),
        POSITION: POSITION.encode(Position(b"log", 3)),
    }


def test_damage_of_any_kind_is_an_error_and_never_another_value(samples):
    draw = random.Random(0)
    for format_, data in samples.items():
        assert format_.encode(format_.decode(data)) == data
        places = {*range(16), *draw.choices(range(len(data)), k=200)}
        flipped = [data[:at] + bytes([data[at] ^ 1 << draw.randrange(8)]) + data[at + 1 :] for at in places]
        others = [other for other in samples.values() if other != data]
        for damaged in (*flipped, *(data[:at] for at in places), data + b"\0", None, b'{"id": 1}', *others):
            with pytest.raises(StateError):
                format_.decode(damaged)


def test_a_later_format_asks_for_an_upgrade():
    later = Format("it", POSITION.tag, POSITION.version + 1, Position).encode(Position())
    with pytest.raises(StateError, match=r"has format 2, but this release reads 1; upgrade"):
        POSITION.decode(later)


def test_pieces_of_two_writers_never_mix():
    first, second = cut(b"a" * 1000, 200), cut(b"b" * 1000, 200)
    jigsaw = Jigsaw()
    wholes = [jigsaw.add(piece) for piece in (*first[:-1], *reversed(second))]
    assert list(filter(None, wholes)) == [b"b" * 1000]


def test_a_follower_ignores_torn_and_older_weights(desk):
    follower = Follower()
    whole, old, torn = (list(entries(b"serving", serving(desk, offset), 300).items()) for offset in (5, 4, 6))
    for key, value in (*whole, *old, *torn[:-1]):
        follower.hear(key, value)
    assert follower.serving.status.offset == 5


def test_kept_snapshots_reach_back_days_but_stay_few():
    kept = []
    for minute in range(10 * 24 * 60):
        kept = worth_keeping([*kept, Kept(minute, minute, 60 * minute)], size=10_000)
    ages = [kept[-1].time - snapshot.time for snapshot in kept]
    assert len(kept) <= 37
    assert all(any(age / 2 <= found <= age for found in ages) for age in (60, 3600, 6 * 3600, 7 * 86400))
    assert len(worth_keeping(kept, size=100 << 20)) == 4
