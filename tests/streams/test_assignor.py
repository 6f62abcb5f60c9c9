from hypothesis import given, settings
from hypothesis import strategies as st

from reweigh.streams.kafka.client.assignor import share_out


def shared(counts, workers, before):
    readers = {worker: set(counts) for worker in workers}
    return share_out(counts, readers, {worker: before.get(worker, {}) for worker in workers}, {})


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(st.sampled_from("elro"), st.integers(1, 13), min_size=1), st.integers(1, 6))
def test_every_topic_is_spread_evenly_and_only_a_newcomer_takes_partitions(counts, size):
    workers = [f"w{number}" for number in range(size)]
    before = shared(counts, workers, {})
    after = shared(counts, [*workers, "new"], before)
    for topic, count in counts.items():
        held = [share.get(topic, []) for share in after.values()]
        assert sorted(number for numbers in held for number in numbers) == list(range(count))
        assert max(map(len, held)) - min(map(len, held)) <= 1
        assert all(set(after[worker].get(topic, [])) <= set(before[worker].get(topic, [])) for worker in workers)


def test_a_topic_goes_only_to_workers_whose_config_reads_it():
    shares = share_out(
        {"events": 2, "answers": 2}, {"old": {"events"}, "new": {"events", "answers"}}, {"old": {}, "new": {}}, {}
    )
    assert shares["new"]["answers"] == [0, 1]
    assert list(shares["old"]) == ["events"]


def test_a_partition_that_two_workers_claim_goes_to_one():
    claim = {"routed": [0]}
    shares = shared({"routed": 2}, ["awake", "woken"], {"awake": claim, "woken": claim})
    assert sorted(share["routed"] for share in shares.values()) == [[0], [1]]
