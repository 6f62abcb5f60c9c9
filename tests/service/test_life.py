"""An event's life on one worker that all these tests share. Each accounts for every record that it sends."""

import json
import time

import psutil
import pytest
from confluent_kafka.admin import NewPartitions

from tests.service.harness import Ensemble, refusal

EXPERTS = {
    "a": {"field": "a"},
    "b": {"field": "scores.b"},
    "rules": {"field": "rules", "range": [0, 100]},
    "trainee": {"field": "trainee", "shadow": True},
}


@pytest.fixture(scope="module", params=["auto", "blend"])
def rule(request):
    return request.param


@pytest.fixture(scope="module")
def ensemble(kafka, tmp_path_factory, rule):
    with Ensemble(kafka, tmp_path_factory.mktemp("life"), experts=EXPERTS, learner={"rule": rule}) as ensemble:
        label_topics = [ensemble.topic("labels"), ensemble.topic("reviews")]
        ensemble.configure(labels={"ttl": "1h", "silence": "unknown", "topic": label_topics})
        ensemble.create(events=3, labels=5)
        ensemble.start()
        yield ensemble


@pytest.fixture
def grown(ensemble):
    """Waits until figures of the status have grown by so much since the test began."""
    before = ensemble.status(predictions=len(ensemble.predictions()))
    start = before["tally"] | before
    return lambda **growth: ensemble.status(**{name: start[name] + more for name, more in growth.items()})


def test_a_first_prediction_is_the_median_or_the_blend_that_it_shows(ensemble, rule):
    shown = ensemble.predict(id="tx-1", time="2026-01-01T00:00:00Z", a=0.9, scores={"b": 0.2}, rules=40, trainee=0.1)
    assert set(shown) == {"id", "time", "prediction", "experts", "weights", "version"}
    assert shown["time"] == "2026-01-01T00:00:00Z"
    assert shown["experts"] == pytest.approx({"a": 0.9, "b": 0.2, "rules": 0.4, "trainee": 0.1})
    assert shown["weights"]["trainee"] == 0
    assert sum(shown["weights"].values()) == pytest.approx(1, abs=1e-9)
    blend = sum(shown["weights"][name] * shown["experts"][name] for name in EXPERTS)
    assert shown["prediction"] == pytest.approx(blend if rule == "blend" else 0.4, abs=1e-9)
    assert b"tx-1" in [record.key() for record in ensemble.read("predictions")]


def test_experts_with_no_usable_answer_get_no_weight(ensemble):
    one = ensemble.predict(a=0.75, scores={"b": 1.5}, rules="high")
    assert one["experts"] == {"a": 0.75, "b": None, "rules": None, "trainee": None}
    assert one["weights"] == {"a": 1, "b": 0, "rules": 0, "trainee": 0}
    assert one["prediction"] == 0.75
    assert ensemble.predict()["prediction"] is None


def test_an_id_is_predicted_once_however_it_is_written(ensemble, grown):
    assert ensemble.predict(id=7, a=0.25)["id"] == 7
    for partition in range(3):
        ensemble.send("events", [{"id": 7, "a": 0.5}, {"id": "7", "a": 0.5}], partition=partition)
    ensemble.send("labels", [{"id": "7", "label": True}])
    grown(predictions=1, repeats=6, learned=1)
    assert ensemble.predictions()[7]["prediction"] == 0.25


def test_a_label_waits_for_its_event(ensemble, grown):
    ensemble.send("labels", [{"id": "early", "label": 1}])
    grown(waiting_labels=1, learned=0)
    ensemble.predict(id="early", a=0.5)
    grown(waiting_labels=0, learned=1)


def test_corrections_and_withdrawals_leave_what_the_last_word_alone_would(ensemble, grown):
    def label(topic, id_, value, **more):
        ensemble.send(topic, [{"id": id_, "label": value, **more}])

    # No other test has labelled an answer of this expert, so its loss is about these events alone.
    answers = {"corrected": 0.9, "stale": 0.8, "blocked": 0.3}
    ensemble.send("events", [{"id": id_, "a": 0.5, "trainee": answer} for id_, answer in answers.items()])
    for id_ in answers:
        label("labels", id_, 1, time=2000)
    grown(learned=3)
    label("reviews", "corrected", 1)
    grown(learned=3, repeats=1)

    label("reviews", "corrected", 0, time=3000)
    label("reviews", "stale", 0, time=1000)
    label("reviews", "blocked", None)
    trainee = grown(learned=2, repeats=2, corrections=1, withdrawals=1)["experts"]["trainee"]
    assert trainee["scored"] == 2
    assert trainee["loss"] == pytest.approx((0.9**2 + 0.2**2) / 2)


def test_aborted_input_was_never_sent(ensemble, grown):
    upstream = ensemble.kafka.producer(transactional_id=ensemble.name)
    upstream.init_transactions()
    for id_, end in (("aborted", upstream.abort_transaction), ("committed", upstream.commit_transaction)):
        upstream.begin_transaction()
        upstream.produce(ensemble.topic("events"), json.dumps({"id": id_, "a": 0.5}), partition=0)
        upstream.produce(ensemble.topic("labels"), json.dumps({"id": id_, "label": 1}), partition=0)
        upstream.flush()
        end()
    grown(predictions=1, learned=1, waiting_labels=0)
    assert {"aborted", "committed"} & set(ensemble.predictions()) == {"committed"}


BAD_RECORDS = [
    ("events", b'{"id": "cut", "a": 0.', "bad_json"),
    ("events", b"", "bad_json"),
    ("events", b'{"id": "\xff\xfe"}', "bad_json"),
    ("events", b'{"id": "deep", "a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "bad_json"),
    ("events", None, "tombstone"),
    ("events", b"[1, 2]", "not_an_object"),
    ("events", b'{"a": 0.5}', "no_id"),
    ("events", b'{"id": 1.5}', "bad_id"),
    ("events", b'{"id": true}', "bad_id"),
    ("events", b'{"id": "' + b"x" * 500_000 + b'"}', "bad_id"),
    ("events", b"x" * 1_048_400, "bad_json"),
    ("labels", b'{"id": "good-0", "label": 2}', "bad_label"),
    ("labels", b'{"id": "good-1", "label": "fraud"}', "bad_label"),
    ("labels", b'{"id": "good-2"}', "bad_label"),
    ("labels", b'{"id": "good-3", "label": 1, "time": "yesterday"}', "bad_time"),
    ("labels", b'{"id": "good-4", "label": 1, "weight": -1}', "bad_weight"),
    ("reviews", None, "tombstone"),
]


def test_each_bad_record_is_rejected_once_and_costs_no_other(ensemble, grown):
    for number, (role, value, _) in enumerate(BAD_RECORDS):
        ensemble.send(role, [value], partition=0, key=b"bad")
        ensemble.send("events", [{"id": f"good-{number}", "a": 0.5}], partition=0)
        ensemble.send("labels", [{"id": f"good-{number}", "label": 0}], partition=0)
    ensemble.send("events", [{"id": "huge", "a": 0.5, "note": "x" * 1_048_000}])
    grown(predictions=len(BAD_RECORDS) + 1, learned=len(BAD_RECORDS), rejects=len(BAD_RECORDS))

    rejects = ensemble.rejects(len(BAD_RECORDS))
    assert len(rejects) == len(BAD_RECORDS)
    by_place = {(reject["topic"], int(reject["partition"]), int(reject["offset"])): reject for reject in rejects}
    sent = [record for role in ("events", "labels", "reviews") for record in ensemble.read(role) if record.key()]
    for record, (_, value, reason) in zip(sent, BAD_RECORDS, strict=True):
        reject = by_place[record.topic(), record.partition(), record.offset()]
        assert reject["reason"] == reason
        if "truncated_from" in reject:
            assert len(value) > 100_000
            assert value.startswith(reject["value"])
        else:
            assert reject["value"] == value
    assert ensemble.workers[0].metric("reweigh_rejects_total", reason="bad_id") == 3


def test_one_set_of_weights_is_learned_and_used_on_every_partition(ensemble, grown):
    lessons = [{"id": f"lesson-{n}", "a": n % 2, "scores": {"b": 0.5}, "rules": 50} for n in range(300)]
    ensemble.send("events", lessons)
    ensemble.send("labels", [{"id": lesson["id"], "label": lesson["a"]} for lesson in lessons])
    status = grown(learned=300)
    assert status["weights"]["a"] > 0.8

    ensemble.until(lambda: ensemble.predict(a=1)["version"] >= status["version"], "the new weights to be in use")
    ensemble.send("events", [{"id": f"exam-{n}", "a": 1, "scores": {"b": 0.5}, "rules": 50} for n in range(40)])
    for number in range(40):
        exam = ensemble.until(lambda id_=f"exam-{number}": ensemble.known(id_), "the exam")
        assert exam["weights"]["a"] > 0.8
    assert ensemble.workers[0].metric("reweigh_weight", expert="a") > 0.8


def test_explain_shows_a_pending_event_as_it_was_served(ensemble, grown):
    served = ensemble.predict(id="why", a=0.75, rules=25)
    ensemble.send("labels", [{"id": "why", "label": 1}])
    grown(learned=1)
    explained = json.loads(ensemble.ask("explain", "why", "--json"))
    assert explained["label"] == 1
    for field in ("prediction", "experts", "weights", "version"):
        assert explained[field] == pytest.approx(served[field], abs=2e-3)
    assert "no-such-id" in refusal(ensemble.run("explain", "no-such-id"))


def test_partitions_added_to_an_input_are_soon_read(ensemble):
    topic = ensemble.topic("events")
    ensemble.kafka.admin.create_partitions([NewPartitions(topic, 4)])[topic].result()
    ensemble.until(lambda: len(ensemble.kafka.partitions(topic)) == 4, "the new partition")
    sent_at = time.monotonic()
    ensemble.send("events", [{"id": "new partition", "a": 0.5}], partition=3)
    ensemble.until(lambda: ensemble.known("new partition"), "its prediction")
    assert time.monotonic() - sent_at < 60  # the client's own refresh would take 5 minutes


def test_an_idle_intake_commits_its_last_offsets(ensemble):
    ensemble.predict(a=0.5)
    ensemble.until(lambda: ensemble.lag("events") == 0, "the group to show no lag")


def test_the_worker_serves_metrics_and_probes_on_loopback_alone(ensemble):
    worker, count = ensemble.workers[0], len(ensemble.predictions())
    assert worker.get("/healthz") is not None
    ensemble.until(lambda: worker.metric("reweigh_predictions_total") == count, "the count of predictions")
    assert worker.metric("reweigh_pending_events") == count
    sockets = psutil.Process(worker.process.pid).net_connections()
    assert [tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN] == [("127.0.0.1", worker.port)]
