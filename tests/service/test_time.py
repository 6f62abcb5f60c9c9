"""The ttl runs on the records' timestamps, and only as far as the labels have been read."""

import json
import time

import pytest

DAY_MS = 86_400_000
TTL_MS = 2 * DAY_MS


def now_ms():
    return int(time.time() * 1000)


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_backlog_turns_no_timely_label_into_silence(new_ensemble):
    ensemble = new_ensemble(labels={"ttl": "2d", "silence": "negative"})
    ensemble.create(events=4, labels=1)
    start = now_ms() - 105 * DAY_MS
    edges = {"just in time": -1, "just too late": 1}
    for day in range(100):
        ids, stamp = range(day * 200, day * 200 + 200), start + day * DAY_MS
        ensemble.send("events", [{"id": n, "a": 0.75, "b": 0.25} for n in ids], timestamp=stamp)
        # Padding and a single partition make the labels far slower to read than the events.
        labels = [{"id": n, "label": 1, "note": "x" * 4000} for n in ids[::2]]
        ensemble.send("labels", labels, timestamp=stamp + TTL_MS - 1000)
        if day == 50:
            for id_, beyond in edges.items():
                ensemble.send("events", [{"id": id_, "a": 0.75, "b": 0.25}], timestamp=stamp)
                ensemble.send("labels", [{"id": id_, "label": 1}], timestamp=stamp + TTL_MS + beyond)
            ensemble.send("labels", [{"id": "no event", "label": 1}], timestamp=stamp + TTL_MS + 1)
    worker = ensemble.start()

    status = ensemble.status(predictions=20_002, pending=0, waiting_labels=0, learned=20_002)
    assert (status["tally"]["matched"], status["tally"]["silences"]) == (10_001, 10_001)
    assert status["experts"]["a"]["loss"] == pytest.approx((0.25**2 + 0.75**2) / 2)
    assert len(ensemble.predictions()) == 20_002
    assert sorted(json.loads(reject["value"])["id"] for reject in ensemble.rejects(2)) == ["just too late", "no event"]
    assert worker.metric("reweigh_pending_events") == 0

    # A forgotten id is free again.
    ensemble.send("events", [{"id": "just in time", "a": 0.5}])
    ensemble.status(predictions=20_003, pending=1, repeats=0)


def test_expiry_waits_for_the_labels_then_goes_on_when_idle_and_after_a_restore(new_ensemble):
    ensemble = new_ensemble(labels={"ttl": "2d", "silence": "negative"})
    ensemble.create(events=2, labels=1)
    stamp, count = now_ms() - 3 * DAY_MS, 50_000

    # While this transaction is open the labels cannot be read to their end, so nothing may expire.
    upstream = ensemble.kafka.producer(transactional_id=ensemble.name, transaction_timeout_ms=600_000)
    upstream.init_transactions()
    upstream.begin_transaction()
    upstream.produce(ensemble.topic("labels"), json.dumps({"id": 0, "label": 1}), timestamp=stamp + DAY_MS)
    upstream.flush()
    ensemble.send("events", [{"id": n, "a": n / count, "b": n % 97 / 97} for n in range(count)], timestamp=stamp)
    first = ensemble.start()
    ensemble.status(predictions=count, pending=count)
    first.stop()
    full = disk_bytes(first.state_dir)
    first.wipe()

    second = ensemble.start()
    ensemble.until(lambda: second.metric("reweigh_pending_events") == count, "the restore")
    upstream.commit_transaction()
    ensemble.status(pending=0, matched=1, silences=count - 1, learned=count)

    ensemble.send("events", [{"id": "last", "a": 0.5}], timestamp=now_ms() - TTL_MS + 2000)
    ensemble.status(predictions=count + 1, pending=0, silences=count)
    assert len(ensemble.predictions()) == count + 1

    def on_disk():
        return disk_bytes(second.state_dir)

    ensemble.until(lambda: on_disk() < full / 4, lambda: f"the store to shrink from {full} bytes; it has {on_disk()}")
    for role in ("routed", "pending", "outcomes"):
        ensemble.until(lambda role=role: ensemble.spans(role)[0][0] > 0, f"the start of {role} to be deleted")


def test_records_with_impossible_stamps_count_as_having_come_now(new_ensemble):
    experts = {"a": {"field": "a"}, "silent": {"topic": f"silent-{now_ms()}", "deadline": "100ms"}}
    ensemble = new_ensemble(labels={"ttl": "8s", "silence": "negative"}, experts=experts)
    for role in ("events", "labels"):
        ensemble.kafka.create(ensemble.topic(role), 1, message_timestamp_after_max_ms=2**63 - 1)
    worker = ensemble.start()
    stamps = [-5000, -1, now_ms() // 1000, now_ms() + 3_000_000, 4_102_444_800_000]
    for number, stamp in enumerate(stamps):
        ensemble.send("events", [{"id": number, "a": 0.75}], timestamp=stamp)
    ensemble.predictions(len(stamps))
    for number, stamp in enumerate(reversed(stamps)):
        ensemble.send("labels", [{"id": number, "label": 1}], timestamp=stamp)
    ensemble.status(pending=0, matched=len(stamps), silences=0, rejects=0)
    assert "impossible timestamp" in worker.log()
