from reweigh.streams.core.ledger.held_rejects import RELEASED_AT_ONCE
from tests.streams.in_memory import InMemoryService


def test_held_rejects_outlast_ttl_and_restores_and_then_come_once_and_in_order():
    service, sent = InMemoryService(), []
    for minute in range(4):
        service.ledger.held_rejects.is_refused = True
        bad = [b"{%d %d" % (minute, number) for number in range(RELEASED_AT_ONCE // 2)]
        service.send("events", 1000 + 60 * minute, *bad, {"id": minute, "a": 0.5})
        service.read_to(1030 + 60 * minute)
        service.restart()
        sent += bad
    assert (len(service.predictions), service.rejects) == (4, [])
    assert service.fold.tally.held_rejects == len(sent)

    service.send("events", 1300, b"{last")
    assert len(service.rejects) == RELEASED_AT_ONCE
    service.read_to(1400)
    service.read_to(1401)
    assert [reject.origin.original.value for reject in service.rejects] == [*sent, b"{last"]
    assert (service.fold.tally.held_rejects, service.held) == (0, [])
    assert service.ledger.position.needed_from > 0
