"""Kafka deletes a group's offsets after a week with no members. The ledger still knows how far it got."""

import pytest

from tests.service.test_operators import expect, send_pairs


@pytest.mark.parametrize("removed", [0, 70], ids=["all retained", "some removed"])
def test_intake_goes_on_from_where_the_ledger_got_to(new_ensemble, removed):
    ensemble = new_ensemble(labels={"ttl": "2s", "silence": "unknown"})
    ensemble.create(events=1, labels=1)
    worker = ensemble.start()
    send_pairs(ensemble, range(300))
    ensemble.send("events", [b"{"])
    ensemble.status(learned=300, pending=0, rejects=1)
    worker.stop()
    worker.wipe()
    ensemble.kafka.admin.delete_consumer_groups([ensemble.name])[ensemble.name].result()

    ensemble.send("events", [{"id": f"removed-{n}", "a": 0.5} for n in range(removed)])
    if removed:
        ensemble.cut("events", 301 + removed)
    send_pairs(ensemble, range(300, 400))
    worker = ensemble.start()
    expect(ensemble, range(400))
    assert worker.metric("reweigh_lost_records_total") == removed
    assert len(ensemble.rejects()) == 1
