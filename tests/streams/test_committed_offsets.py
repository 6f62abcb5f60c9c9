"""A coordinator that cannot answer must never look like one that has no offsets."""

import asyncio
from unittest.mock import AsyncMock

import pytest
from aiokafka import TopicPartition
from aiokafka.errors import GroupLoadInProgressError, NotCoordinatorForGroupError
from aiokafka.protocol.commit import OffsetFetchResponse_v3

from reweigh.streams.kafka.client.group import fetch_committed

PLACES = [TopicPartition("events", 0), TopicPartition("events", 1)]


def fetch(topics, error_code):
    coordinator = AsyncMock(group_id="fraud")
    coordinator._send_req.return_value = OffsetFetchResponse_v3(0, topics, error_code)
    return asyncio.run(fetch_committed(coordinator, PLACES))


def test_a_partition_with_no_offset_is_left_out():
    assert fetch([("events", [(0, 7, "note", 0), (1, -1, "", 0)])], 0) == {PLACES[0]: (7, "note")}


@pytest.mark.parametrize("error", [GroupLoadInProgressError, NotCoordinatorForGroupError])
def test_an_error_is_raised_whether_of_the_response_or_of_a_partition(error):
    with pytest.raises(error):
        fetch([], error.errno)
    with pytest.raises(error):
        fetch([("events", [(0, -1, "", error.errno)])], 0)
