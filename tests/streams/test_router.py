"""Rows from several input partitions travel together, and each is still known by its own partition and offset."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from reweigh.streams.core.codecs.decoding import Decoder
from reweigh.streams.core.intake.router import Router, Slice, partitions_of
from reweigh.streams.core.ledger.keyed_state import Metadata
from reweigh.streams.core.ledger.rejects import origin_of
from reweigh.streams.core.ledger.seen import Seen
from reweigh.streams.core.rows import LabelRows
from reweigh.streams.core.topics.routed import ROUTED_BATCH, Source, pack
from tests.streams.in_memory import MemoryStore, make_config

LEDGERS = 3


def labels(partition, offsets):
    """Every seventh is bad."""

    def record(offset):
        value = json.dumps({"id": f"{partition}-{offset}", "label": 9 if offset % 7 == 0 else offset % 2}).encode()
        return SimpleNamespace(offset=offset, timestamp=1000, key=None, value=value, headers=[])

    return Slice("t-labels", Source(partition, 1, 1.0), list(map(record, offsets)), np.ones(len(offsets)))


@pytest.mark.parametrize("record_bytes", [400, 100_000])
def test_each_row_arrives_once_where_its_id_belongs_however_batches_are_cut_and_repeated(record_bytes):
    seen = [Seen(Metadata(MemoryStore())) for _ in range(LEDGERS)]
    arrived = []
    for slices in (
        [labels(0, range(30)), labels(1, range(10)), labels(0, range(30, 40))],
        [labels(1, range(5, 50)), labels(0, range(20, 50))],
    ):
        config = make_config(labels={"ttl": "10s", "silence": "unknown"})
        for ledger, batch in Router(config, Decoder(config), LEDGERS, None, slices, 2.0).batches([]).items():
            for data in pack(batch, record_bytes):
                assert len(data) <= record_bytes
                for section in ROUTED_BATCH.decode(data).sections:
                    rows = seen[ledger].new_in(section.topic, section.sources, section.rows)
                    for row in range(len(rows)):
                        origin = origin_of(section, rows, row)
                        id_ = f"{origin.partition}-{origin.offset}"
                        assert json.loads(origin.original.value)["id"] == id_
                        if isinstance(rows, LabelRows):
                            assert (rows.key[row].decode(), rows.value[row, 0]) == (id_, origin.offset % 2)
                            assert np.array_equal(partitions_of([rows.key[row]], LEDGERS), [ledger])
                        arrived.append((origin.partition, origin.offset, type(rows).__name__))
                seen[ledger].flush()
    kinds = ["LabelRows" if offset % 7 else "RejectRows" for offset in range(50)]
    assert sorted(arrived) == [(partition, *row) for partition in (0, 1) for row in enumerate(kinds)]
