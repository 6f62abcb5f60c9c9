"""What operators, and Kafka's own housekeeping, do to a running ensemble."""

import random
import socket
import time
from collections import Counter

import pytest

from reweigh.streams.broker import Broker
from tests.service.harness import Ensemble, Kafka, refusal

INTERNAL = ("routed", "pending", "outcomes", "weights")
ALL = ("events", "labels", "predictions", "rejects", *INTERNAL)


def send_pairs(ensemble, ids, **record):
    ensemble.send("events", [{"id": n, "a": 0.75, "b": 0.25} for n in ids], **record)
    ensemble.send("labels", [{"id": n, "label": 1} for n in ids], **record)


def expect(ensemble, ids):
    """These events, and no others, were predicted once and learned once."""
    ensemble.status(predictions=len(ids), learned=len(ids))
    assert ensemble.predictions().keys() == set(ids)


def test_inputs_that_are_recreated_rewound_or_cut_by_retention(new_ensemble):
    ensemble = new_ensemble()
    ensemble.create(events=1, labels=1)
    worker = ensemble.start()
    send_pairs(ensemble, range(300))
    expect(ensemble, range(300))

    # Recreated under a running worker: new events take offsets that it has seen before.
    ensemble.kafka.delete(ensemble.topic("events"))
    ensemble.create(events=1)
    send_pairs(ensemble, range(250, 400))
    expect(ensemble, range(400))

    # Moved to the end, past a hundred events, and then back to the start.
    worker.stop()
    send_pairs(ensemble, range(400, 500))
    ensemble.move_offsets("events", ensemble.spans("events")[0][1])
    worker = ensemble.start()
    send_pairs(ensemble, range(500, 600))
    expect(ensemble, [*range(400), *range(500, 600)])
    worker.stop()
    ensemble.move_offsets("events", 0)
    worker = ensemble.start()
    expect(ensemble, range(600))

    # Retention takes seventy events that were never read.
    worker.stop()
    send_pairs(ensemble, range(600, 700))
    ensemble.cut("events", ensemble.spans("events")[0][1] - 30)
    worker = ensemble.start()
    expect(ensemble, [*range(600), *range(670, 700)])
    assert worker.metric("reweigh_lost_records_total") == 70
    assert any("ERROR" in line and ensemble.topic("events") in line for line in worker.log().splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("more", [100, 600], ids=["shorter", "longer"])
def test_an_input_recreated_while_no_worker_runs(new_ensemble, more):
    ensemble = new_ensemble()
    ensemble.create(events=1, labels=1)
    worker = ensemble.start()
    send_pairs(ensemble, range(300))
    expect(ensemble, range(300))
    worker.stop()
    ensemble.kafka.delete(ensemble.topic("events"))
    ensemble.create(events=1)
    send_pairs(ensemble, range(300, 300 + more))
    ensemble.start()
    expect(ensemble, range(300 + more))


@pytest.mark.parametrize(
    "role", ["pending", *(pytest.param(r, marks=pytest.mark.slow) for r in ("routed", "outcomes"))]
)
def test_a_worker_stops_if_what_it_needs_of_an_internal_topic_is_gone(new_ensemble, role):
    ensemble = new_ensemble(kafka={"partitions": 1})
    worker = ensemble.start()
    send_pairs(ensemble, range(100))
    expect(ensemble, range(100))
    worker.stop()
    worker.wipe()
    if role != "pending":
        ensemble.send(role, [b"never read"] * 2)
    ensemble.cut(role, ensemble.spans(role)[0][1])
    send_pairs(ensemble, range(100))

    worker = ensemble.launch()
    assert worker.exit_status() == 1
    assert ensemble.topic(role) in worker.log().splitlines()[-1]
    assert "Traceback" not in worker.log()
    assert len(ensemble.predictions()) == 100


@pytest.mark.slow
def test_an_old_state_folder_meets_recreated_topics(new_ensemble):
    ensemble = new_ensemble()
    worker = ensemble.start()
    send_pairs(ensemble, range(100))
    expect(ensemble, range(100))
    worker.stop()
    ensemble.forget()
    ensemble.kafka.delete(*map(ensemble.topic, ALL))

    # Another worker first takes the new logs past the offsets that the old folder remembers.
    worker = ensemble.start(state="two")
    for start in range(1000, 1200, 10):
        send_pairs(ensemble, range(start, start + 10))
        ensemble.predictions(start - 990)
    worker.stop()
    ensemble.start()
    send_pairs(ensemble, [*range(100), *range(1000, 1200)])
    expect(ensemble, [*range(100), *range(1000, 1200)])


@pytest.mark.slow
def test_topics_that_allow_only_100_kb_a_message_and_long_ids(new_ensemble):
    ensemble = new_ensemble()
    for role in ALL[2:]:
        policy = "compact" if role == "weights" else "delete"
        partitions = 1 if role in ("outcomes", "weights") else 2
        ensemble.kafka.create(ensemble.topic(role), partitions, max_message_bytes=100_000, cleanup_policy=policy)
    ensemble.configure(events={"segment": "shop"})
    ensemble.create(events=1, labels=1)
    ids = [random.Random(n).randbytes(500).hex() for n in range(3000)]
    ensemble.send("events", [*({"id": id_, "a": 0.75, "b": 0.5, "shop": id_} for id_ in ids), b"x" * 900_000])
    ensemble.send("labels", [{"id": id_, "label": 1} for id_ in ids])
    worker = ensemble.start()
    expect(ensemble, ids)
    assert ["truncated_from" in reject for reject in ensemble.rejects(1)] == [True]

    # So many segments make a state of several records, which must come back whole.
    worker.stop()
    worker.wipe()
    ensemble.start()
    send_pairs(ensemble, [ids[0], "one more"])
    expect(ensemble, [*ids, "one more"])


@pytest.mark.slow
def test_weights_that_could_not_be_written_are_written_on_an_idle_stream(new_ensemble):
    ensemble = new_ensemble()
    worker = ensemble.start()
    send_pairs(ensemble, range(100))
    expect(ensemble, range(100))

    ensemble.kafka.alter(ensemble.topic("weights"), max_message_bytes=100)
    ensemble.until(lambda: "Could not write the weights" in worker.log(), "the failure to be logged")
    send_pairs(ensemble, range(100, 200))
    ensemble.predictions(200)
    ensemble.until(lambda: ensemble.lag("labels") == 0, "the labels to be read")
    assert ensemble.status()["learned"] == 100
    ensemble.kafka.alter(ensemble.topic("weights"), max_message_bytes=None)
    expect(ensemble, range(200))


@pytest.mark.slow
def test_an_old_learner_that_wakes_on_an_idle_stream_leaves_no_stale_weights(new_ensemble):
    ensemble = new_ensemble()
    workers = [ensemble.launch(state=state) for state in ("one", "two")]
    ensemble.shared_by(2)
    send_pairs(ensemble, range(100))
    expect(ensemble, range(100))
    old = ensemble.until(lambda: [w for w in workers if w.metric("reweigh_is_learner")], "a learner")[0]
    old.pause()
    send_pairs(ensemble, range(100, 200))
    newest = ensemble.status(learned=200)

    old.wake()
    ensemble.shared_by(2)
    woke_at = time.time()
    ensemble.until(lambda: all(w.metric("reweigh_status_timestamp_seconds") > woke_at for w in workers), "new weights")
    assert [worker.metric("reweigh_learned_events") for worker in workers] == [200, 200]
    assert ensemble.status()["weights"] == newest["weights"]


def test_workers_share_the_ledger_and_the_events_evenly(new_ensemble):
    ensemble = new_ensemble(kafka={"partitions": 4})
    ensemble.create(events=6, labels=5)
    for state in ("one", "two"):
        ensemble.launch(state=state)
    ensemble.shared_by(2)
    shares = [Counter(role for role, _ in owned) for owned in ensemble.members().values()]
    assert [(share["routed"], share["events"]) for share in shares] == [(2, 3), (2, 3)]


@pytest.mark.slow
def test_an_outage_is_waited_out_quietly_and_sigterm_during_one_is_prompt(tmp_path):
    with Broker(tmp_path / "kafka") as node, Ensemble(Kafka(node.address), tmp_path) as ensemble:
        staying, leaving = (ensemble.launch(state=state) for state in ("one", "two"))
        staying.ready()
        leaving.ready()
        send_pairs(ensemble, range(1000))
        logged = len(staying.log())
        node.kill()
        ensemble.until(lambda: staying.get("/readyz") is None, "the worker to say that it is not ready")
        assert staying.get("/healthz") is not None
        assert leaving.stop() < 10

        node.start()
        send_pairs(ensemble, range(1000, 2000))
        expect(ensemble, range(2000))
        assert len(staying.log()) - logged < 10_000, staying.log()
        assert "Traceback" not in staying.log() + leaving.log()


def test_a_wrong_config_an_unreachable_broker_and_a_busy_port_each_give_one_message(new_ensemble):
    ensemble = new_ensemble()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (message,) = refusal(ensemble.run("run", "--port", port, "--state-dir", ensemble.folder / "s")).splitlines()
    assert str(port) in message
    assert "--port" in message

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        ensemble.configure(kafka={"brokers": address})
        logged = [line for line in ensemble.refused().splitlines() if "INFO Starting" not in line]
        for (message,) in (logged, refusal(ensemble.run("status")).splitlines()):
            assert f"cannot reach Kafka at {address}" in message

    ensemble.configure(labels={"tll": "1h", "silence": "unknown"})
    (message,) = ensemble.refused().splitlines()
    assert "unknown key labels.tll; did you mean ttl?" in message
