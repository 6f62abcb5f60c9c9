from hypothesis import given, settings
from hypothesis import strategies as st

from reweigh.streams.kafka.client.placement import Holdings, place


class Workers:
    """A group in which every standby copy catches up between one rebalance and the next."""

    def __init__(self, count, standbys=True):
        self.count, self.standbys = count, standbys
        self.held, self.generation = {}, 0
        self.cold_takes = self.full_copies = 0

    def rebalance(self):
        duties = place(self.count, self.held, self.standbys)
        assert sorted(number for own in duties.values() for number in own.owned) == list(range(self.count))
        self.generation += 1
        for worker, own in duties.items():
            was = self.held[worker]
            assert not own.owned & own.standby
            self.cold_takes += len(own.owned - was.serving - was.warm)
            self.full_copies += len((own.owned | own.standby) - was.offsets.keys())
            offsets = was.offsets | dict.fromkeys(own.owned | own.standby, self.generation)
            self.held[worker] = Holdings(self.generation, own.owned, own.standby, offsets)
        return duties

    def settle(self):
        """Return the duties once no worker would ask for another rebalance."""
        for _ in range(3):
            duties = self.rebalance()
            if not any(own.warming for own in duties.values()):
                return duties
        raise AssertionError("the placement does not settle")


def started(count, size, **options):
    group = Workers(count, **options)
    for number in range(size):
        group.held[f"w{number}"] = Holdings()
        group.settle()
    group.cold_takes = group.full_copies = 0
    return group


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 13), st.lists(st.integers(0, 5), max_size=12))
def test_as_workers_come_and_go_partitions_move_only_to_warm_copies_and_end_up_even(count, changes):
    group, folders = started(count, 1), {}
    for worker in (f"w{number}" for number in changes):
        if worker not in group.held:
            group.held[worker] = Holdings(offsets=folders.get(worker, {}))
        elif len(group.held) > 1:
            folders[worker] = group.held.pop(worker).offsets
        duties = group.settle().values()
        assert group.cold_takes == 0
        owned = [len(own.owned) for own in duties]
        assert max(owned) - min(owned) <= 1
        standbys = sorted(number for own in duties for number in own.standby)
        assert standbys == (list(range(count)) if len(duties) > 1 else [])
        assert any(own.uncovered for own in duties) == (len(duties) == 1)


def test_a_newcomer_owns_nothing_until_it_has_caught_up_and_the_others_stay_covered():
    group = started(12, 2)
    group.held["new"] = Holdings()
    duties = group.rebalance()
    assert not duties["new"].owned
    assert duties["new"].warming == duties["new"].standby
    assert not any(own.uncovered for own in duties.values())
    assert len(group.rebalance()["new"].owned) == 4


def test_a_worker_that_restarts_with_its_folder_copies_nothing_afresh():
    group = started(12, 3)
    folder = group.held.pop("w1").offsets
    group.settle()
    group.held["back"], group.full_copies = Holdings(offsets=folder), 0
    assert len(group.settle()["back"].owned) == 4
    assert group.full_copies == 0


def test_with_no_warm_copy_a_partition_goes_to_the_one_that_has_read_furthest():
    duties = place(2, {"a": Holdings(offsets={0: 5, 1: 5}), "b": Holdings(offsets={0: 9, 1: 9})})
    assert (duties["b"].owned, duties["b"].uncovered, duties["a"].warming) == ({0, 1}, {0, 1}, {0, 1})


def test_a_worker_that_wakes_from_a_pause_is_not_taken_for_the_owner():
    duties = place(2, {"awake": Holdings(8, {0, 1}), "woken": Holdings(7, {0, 1})})
    assert (duties["awake"].owned, duties["woken"].warming) == ({0, 1}, {0, 1})


def test_without_standbys_a_hand_over_is_still_warm():
    group = started(4, 1, standbys=False)
    group.held["new"] = Holdings()
    assert [(len(own.owned), own.standby) for own in group.settle().values()] == [(2, set())] * 2
    assert group.cold_takes == 0
