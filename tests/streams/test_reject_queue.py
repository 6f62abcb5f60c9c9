from tests.streams.in_memory import InMemoryService


def test_rejects_that_cannot_be_sent_outlast_ttl_and_restores_and_then_come_once_and_in_order():
    service, sent = InMemoryService(), []
    service.takes_rejects = False
    for minute in range(80):
        bad = [b"{%d %d" % (minute, number) for number in range(3)]
        service.send("events", 1000 + 60 * minute, *bad, {"id": minute, "a": 0.5})
        service.read_to(1030 + 60 * minute)
        service.restart()
        sent += bad
    assert (len(service.predictions), service.rejects) == (80, [])
    assert service.learner_state.tally.held_rejects == len(sent)

    service.takes_rejects = True
    service.send_rejects()
    service.restart()
    service.settle()
    assert [reject.origin.original.value for reject in service.rejects] == sent
    assert (service.learner_state.tally.held_rejects, service.held) == (0, [])
    assert service.ledger.position.needed_from == len(service.changelog) - 1


def test_a_steady_flow_of_rejects_does_not_keep_the_changelog_from_being_cut():
    service = InMemoryService()
    for second in range(100):
        service.produce("events", 1000 + second, b"{")
        service.intake("events", second)
        service.step()
        assert service.learner_state.tally.held_rejects == 1
    assert service.ledger.position.needed_from >= len(service.changelog) - 2
