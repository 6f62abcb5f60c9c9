"""Record batches, checked against aiokafka's own builder."""

import pytest
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from hypothesis import given, settings
from hypothesis import strategies as st

from reweigh.streams.kafka.client.batches import LARGE_BYTES, ProducerState, read_batches, write_batch

LARGE = (None, b"x" * LARGE_BYTES, [])
PRODUCER = ProducerState(id=7, epoch=2, transactional=False, sequence=40)
FIELDS = st.none() | st.binary(max_size=200)
RECORDS = st.tuples(FIELDS, FIELDS, st.lists(st.tuples(st.text(max_size=9), FIELDS), max_size=2))


@settings(derandomize=True, deadline=None)
@given(st.lists(RECORDS, max_size=80), st.booleans())
def test_large_records_are_laid_out_as_aiokafka_would(others, transactional):
    records = [LARGE, *others]
    builder = DefaultRecordBatchBuilder(2, 0, transactional, 7, 2, 40, 1 << 20)
    for offset, record in enumerate(records):
        builder.append(offset, 1234, *record)
    batch = write_batch(records, PRODUCER._replace(transactional=transactional), 1234, 1 << 20)
    assert batch == (builder.build(), len(records))


@pytest.mark.parametrize("record", [LARGE, (b"key", b"small", [])], ids=["large", "small"])
def test_a_batch_takes_as_many_records_as_fit_and_at_least_one(record):
    three = len(write_batch([record] * 3, PRODUCER, 0, 1 << 20).data)
    assert [write_batch([record] * 5, PRODUCER, 0, limit).size for limit in (1, three - 1, three + 1)] == [1, 2, 3]


def test_damage_to_any_batch_of_a_fetch_is_found_and_a_cut_one_is_left_for_the_next():
    whole = bytes(write_batch([LARGE], PRODUCER, 0, 1 << 20).data)
    fetched = read_batches(whole * 2 + whole[:100], [])
    assert [[record.value for record in batch] for batch, _ in fetched] == [[LARGE[1]]] * 2
    for at in (21, len(whole) - 1, len(whole) + 21, 2 * len(whole) - 1):
        damaged = bytearray(whole * 2)
        damaged[at] ^= 1
        with pytest.raises(CorruptRecordException):
            list(read_batches(bytes(damaged), []))
