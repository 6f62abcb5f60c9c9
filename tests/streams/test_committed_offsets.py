"""Committed offsets, when the coordinator cannot answer."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest
from aiokafka import TopicPartition
from aiokafka.errors import (
    GroupLoadInProgressError,
    NotCoordinatorForGroupError,
    RebalanceInProgressError,
    RequestTimedOutError,
)
from aiokafka.protocol.commit import OffsetCommitResponse_v3, OffsetFetchResponse_v3

from reweigh.streams.kafka.client.group import Group, fetch_committed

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


def test_after_a_commit_that_got_no_answer_the_next_waits_for_a_new_generation():
    coordinator = AsyncMock(group_id="fraud", member_id="me", generation=4, request_rejoin=Mock())
    coordinator._send_req.side_effect = [RequestTimedOutError(), OffsetCommitResponse_v3(0, [("events", [(0, 0)])])]
    group, offsets = Group(Mock()), {PLACES[0]: (7, "note")}
    for error in (RequestTimedOutError, RebalanceInProgressError):
        with pytest.raises(error):
            asyncio.run(group._commit(coordinator, offsets))
    assert (coordinator._send_req.call_count, coordinator.request_rejoin.call_count) == (1, 1)
    coordinator.generation = 5
    asyncio.run(group._commit(coordinator, offsets))
    assert coordinator._send_req.call_count == 2
