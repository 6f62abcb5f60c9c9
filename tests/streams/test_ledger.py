import json
from itertools import permutations

import pytest

from reweigh.experts.errors import StateError, UsageError
from reweigh.streams.core.fit import check_fit
from reweigh.streams.core.fold import Fold, new_learner
from reweigh.streams.core.ledger import Ledger
from reweigh.streams.core.rejects import MAX_WAITING_LABELS
from tests.streams.desk import RECORD_BYTES, Desk, make_config

EVENT = {"id": "e", "a": 0.75, "b": 0.25}


def learned(desk):
    return desk.fold.learner.diagnostics()


def reasons(desk):
    return [reason for reason, _, _ in desk.rejects]


def test_a_prediction_echoes_the_event_and_shows_its_blend():
    desk = Desk()
    desk.send("events", 100, {"id": 7, "time": "2026-01-01T00:00:00Z", "a": 0.75}, {"id": "7", "b": 0.5}, {"id": 8})
    assert desk.predictions == [
        {
            "id": 7,
            "time": "2026-01-01T00:00:00Z",
            "prediction": 0.75,
            "experts": {"a": 0.75, "b": None},
            "weights": {"a": 1.0, "b": 0.0},
            "version": 0,
        },
        {
            "id": 8,
            "time": None,
            "prediction": None,
            "experts": {"a": None, "b": None},
            "weights": {"a": 0.0, "b": 0.0},
            "version": 0,
        },
    ]


def test_classes_are_shown_and_learned_by_name():
    desk = Desk(make_config(task="multiclass", classes=["H", "D", "A"], labels={"ttl": "10s"}))
    desk.send("events", 100, {"id": 1, "a": [0.5, 0.5, 0.0]})
    desk.send("labels", 101, {"id": 1, "label": "A"}, {"id": 1, "label": "X"})
    assert desk.predictions[0]["experts"] == {"a": {"H": 0.5, "D": 0.5, "A": 0.0}, "b": None}
    assert learned(desk).loss == 1.5
    assert reasons(desk) == ["bad_label"]


def test_a_vector_is_shown_and_learned_as_a_list():
    desk = Desk(make_config(task="regression", outputs=2, labels={"ttl": "10s"}))
    desk.send("events", 100, {"id": 1, "a": [1, 2], "b": [3, 4]})
    desk.send("labels", 101, {"id": 1, "label": [2, 5]}, {"id": 1, "label": [2]})
    assert desk.predictions[0]["prediction"] == [2, 3]
    assert learned(desk).loss == 4
    assert reasons(desk) == ["bad_label"]


@pytest.mark.parametrize(("stamp", "loss", "rejected"), [(109.999, 0.0625, []), (110.001, 0.5625, ["late_label"])])
def test_a_millisecond_decides_whether_a_label_is_in_time(stamp, loss, rejected):
    desk = Desk()
    desk.send("events", 100, {"id": "e", "a": 0.75})
    desk.send("labels", stamp, {"id": "e", "label": 1})
    desk.read_to(200)
    assert (learned(desk).learned, learned(desk).loss, reasons(desk)) == (1, loss, rejected)


def test_nothing_expires_until_every_input_has_been_read_that_far():
    desk = Desk(make_config(labels={"ttl": "10s", "silence": "negative", "topic": ["t-labels", "t-disputes"]}))
    desk.send("events", 100, EVENT)
    desk.read_to(9000, "events", "labels")
    desk.read_to(105, "disputes")
    assert desk.fold.tally.pending == 1
    desk.read_to(9000, "disputes")
    assert (desk.fold.tally.pending, desk.fold.tally.silences) == (0, 1)


def test_old_events_on_an_idle_topic_wait_for_their_labels():
    desk = Desk()
    desk.read_to(9000)
    desk.send("events", 100, EVENT)
    desk.send("labels", 101, {"id": "e", "label": 1})
    assert (desk.fold.tally.matched, desk.fold.tally.silences) == (1, 0)


def test_a_correction_leaves_the_counts_and_losses_of_the_last_label_alone():
    corrected, plain = Desk(), Desk()
    for desk, labels in ((corrected, [1, 1, 0]), (plain, [0])):
        desk.send("events", 100, EVENT)
        for label in labels:
            desk.send("labels", 101, {"id": "e", "label": label})
    assert learned(corrected).learned == 1
    assert learned(corrected).experts["a"].loss == learned(plain).experts["a"].loss == 0.5625


def test_what_is_sent_again_after_it_was_forgotten_changes_nothing():
    desk = Desk()
    desk.send("events", 100, EVENT, b"{")
    desk.read_to(200)
    desk.intake("events", 0)
    desk.settle()
    assert (len(desk.predictions), reasons(desk)) == (1, ["bad_json"])


def test_a_topic_made_again_is_not_mistaken_for_repeats():
    desk = Desk()
    desk.send("events", 100, EVENT)
    desk.topics.clear()
    desk.produce("events", 101, EVENT | {"id": "new"})
    desk.produce("events", 101, EVENT)
    desk.intake("events", 0, reading=1)
    desk.settle()
    assert [prediction["id"] for prediction in desk.predictions] == ["e", "new"]


def test_a_stuck_id_cannot_grow_without_bound():
    desk = Desk()
    desk.send("labels", 100, *[{"id": "stuck", "label": 1}] * (MAX_WAITING_LABELS + 5))
    assert reasons(desk) == ["too_many_labels"] * 5
    assert desk.fold.tally.waiting_labels == MAX_WAITING_LABELS


def test_pending_events_credit_whoever_answered_them_after_the_config_changes():
    desk = Desk()
    desk.send("events", 100, EVENT)
    desk.produce("events", 100, EVENT | {"id": "in flight"})
    desk.intake("events", 1)
    desk.restart(make_config(experts={"c": {"field": "c"}, "b": {"field": "b"}}))
    desk.send("events", 101, {"id": "new", "b": 0.25, "c": 1.0})
    desk.send("labels", 102, *({"id": key, "label": 0} for key in ("e", "new", "in flight")))
    assert desk.predictions[1]["experts"] == {"c": None, "b": 0.25}
    assert {name: (said.scored, said.loss) for name, said in learned(desk).experts.items()} == {
        "c": (1, 1.0),
        "b": (3, 0.0625),
    }


def test_the_changelog_is_needed_for_little_more_than_one_ttl():
    desk = Desk()
    for second in range(100, 200):
        desk.send("events", second, EVENT | {"id": second})
        desk.read_to(second)
    needed = desk.changelog[desk.ledger.bookmark.needed_from :]
    assert 10 <= sum(any(key.startswith(b"c") and value for key, value in batch.items()) for batch in needed) <= 13


def test_the_state_is_the_same_from_any_snapshot():
    desk = Desk(make_config(learner={"rule": "mlpol"}))
    for second in range(100, 130):
        desk.send("events", second, EVENT | {"id": second})
        desk.send("labels", second, {"id": second - 2, "label": second % 2})
        desk.read_to(second)
    for cut in (0, 17, len(desk.outcomes)):
        fold = Fold(desk.config)
        fold.apply(desk.outcomes[:cut], cut)
        fold = Fold(desk.config, fold.snapshot())
        fold.apply(desk.outcomes[cut:], len(desk.outcomes))
        assert fold.snapshot() == desk.fold.snapshot()


def test_a_changed_task_or_partition_count_stops_the_ledger():
    desk = Desk()
    desk.send("events", 100, EVENT)
    with pytest.raises(StateError, match="another task"):
        Ledger(make_config(task="regression", labels={"ttl": "10s"}), desk.store, 0, 1, RECORD_BYTES)
    with pytest.raises(StateError, match="had 1 partitions and now has 2"):
        Ledger(desk.config, desk.store, 0, 2, RECORD_BYTES)


def test_an_ensemble_whose_prediction_cannot_fit_its_topic_is_refused():
    config = make_config(experts={f"expert-{number}": {"field": "a"} for number in range(200)})
    limits = dict.fromkeys(("predictions", "routed", "outcomes"), 100_000)
    check_fit(config, new_learner(config).weights(), limits)
    with pytest.raises(UsageError, match=r"t-predictions.*max\.message\.bytes"):
        check_fit(config, new_learner(config).weights(), limits | {"predictions": 16_000})


@pytest.mark.parametrize(
    ("role", "value", "reason"),
    [
        ("events", None, "tombstone"),
        ("events", b"", "bad_json"),
        ("events", b'{"id": "e", "a": 0.', "bad_json"),
        ("events", b'{"id": "\xff"}', "bad_json"),
        ("events", b'{"id": "\\ud800"}', "bad_json"),
        ("events", b'{"id": 1, "x": ' + b"[" * 5000 + b"]" * 5000 + b"}", "bad_json"),
        ("events", b"[1]", "not_an_object"),
        ("events", {"a": 1}, "no_id"),
        ("events", {"id": True}, "bad_id"),
        ("events", {"id": 1.5}, "bad_id"),
        ("events", {"id": ""}, "bad_id"),
        ("events", {"id": "x" * 1025}, "bad_id"),
        ("events", {"id": 10**30, "a": float("nan")}, "bad_id"),
        ("events", {"id": 1, "time": "x" * 300}, "bad_time"),
        ("events", {"id": 1, "time": 10**30, "a": float("nan")}, "bad_time"),
        ("labels", {"id": 1}, "bad_label"),
        ("labels", {"id": 1, "label": 2}, "bad_label"),
        ("labels", {"id": 1, "label": "1"}, "bad_label"),
        ("labels", {"id": 1, "label": [1]}, "bad_label"),
        ("labels", {"id": 1, "label": float("nan")}, "bad_label"),
        ("labels", {"id": 1, "label": 1, "time": "yesterday"}, "bad_time"),
        ("labels", {"id": 1, "label": 1, "time": float("inf")}, "bad_time"),
        ("labels", {"id": 1, "label": 1, "weight": -1}, "bad_weight"),
        ("labels", {"id": 1, "label": 1, "weight": True}, "bad_weight"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_record_is_rejected_as_it_came_and_costs_no_other(role, value, reason):
    desk = Desk()
    good = [EVENT | {"label": 1, "id": key} for key in ("before", "after")]
    desk.send(role, 100, good[0], value, good[1])
    desk.send("labels" if role == "events" else "events", 100, *good)
    ((found, _, origin),) = desk.rejects
    assert (found, origin.topic, origin.offset) == (reason, f"t-{role}", 1)
    assert origin.original.value == desk.topics[f"t-{role}"][1].value
    assert learned(desk).learned == 2


def test_nan_as_python_writes_it_costs_only_that_answer():
    desk = Desk()
    desk.send("events", 100, {"id": 1, "a": float("nan"), "b": 0.25})
    assert desk.predictions[0]["experts"] == {"a": None, "b": 0.25}


def test_large_records_and_long_ids_are_cut_to_fit():
    desk = Desk()
    ids = [f"{number:01000}" for number in range(100)]
    desk.send("events", 100, *(EVENT | {"id": key} for key in ids), b"x" * 900_000)
    desk.send("labels", 101, *({"id": key, "label": 1, "note": "x" * 20_000} for key in ids))
    assert max(map(len, desk.routed + desk.outcomes)) <= RECORD_BYTES
    assert learned(desk).learned == 100
    ((_, _, origin),) = desk.rejects
    assert origin.original.cut_from == 900_000
    assert origin.original.value.startswith(b"x" * 15_000)


def test_an_orphan_label_is_rejected_as_it_came_when_its_own_ttl_ends():
    desk = Desk()
    desk.send("labels", 100, label := {"id": "nobody", "label": 1, "case": "C-17"})
    desk.read_to(109)
    assert desk.rejects == []
    desk.read_to(112)
    ((reason, _, origin),) = desk.rejects
    assert (reason, json.loads(origin.original.value)) == ("orphan_label", label)


def test_names_ids_and_times_stay_text_in_a_prediction():
    odd = '100%b "sure",\n\\'
    desk = Desk(make_config(experts={odd: {"field": "a"}, "b": {"field": "b"}}))
    desk.send("events", 100, {"id": odd, "time": {odd: [1, 2]}, "a": 0.5}, {"id": 2, "b": 0.25})
    first, second = desk.predictions
    assert (first["id"], first["time"], first["experts"]) == (odd, {odd: [1, 2]}, {odd: 0.5, "b": None})
    assert (first["weights"], second["weights"]) == ({odd: 1, "b": 0}, {odd: 0, "b": 1})


@pytest.mark.parametrize("order", list(permutations([100, 108, 116])))
def test_of_copies_read_together_the_earliest_is_the_event(order):
    desk = Desk()
    for stamp in order:
        desk.produce("events", stamp, EVENT | {"time": stamp})
    desk.intake("events", 0)
    desk.settle()
    assert [prediction["time"] for prediction in desk.predictions] == [100, 116]


def test_too_many_labels_never_cost_the_one_that_would_stand():
    desk = Desk()
    stale = {"id": EVENT["id"], "label": 0, "time": 1}
    desk.send("labels", 100, stale | {"label": 1, "time": 2}, *[stale] * (MAX_WAITING_LABELS + 50))
    desk.send("events", 101, EVENT | {"a": 1})
    assert learned(desk).experts["a"].loss == 0


@pytest.mark.parametrize("wrong", [{"label": 1e12}, {"label": 1e100}, {"label": 90, "weight": 1e15}])
@pytest.mark.parametrize("labels_between", [0, 10_000])
def test_correcting_an_absurd_label_restores_the_recent_losses(wrong, labels_between):
    desk = Desk(make_config(task="regression", labels={"ttl": "10s"}))
    ids = range(600 + labels_between)
    desk.send("events", 100, *({"id": n, "a": 101, "b": 110} for n in ids))
    desk.send("labels", 101, *({"id": n, "label": 100} for n in ids[:600]))
    desk.send("labels", 102, {"id": 0} | wrong)
    desk.send("labels", 103, *({"id": n, "label": 100} for n in ids[600:]))
    desk.send("labels", 104, {"id": 0, "label": 100})
    assert [expert.recent_loss for expert in learned(desk).experts.values()] == pytest.approx([1, 100])
