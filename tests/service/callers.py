"""Servers under steady requests, for the fault suite. Every reply is kept, to be checked against the topic."""

import itertools
import json
import time
from collections import defaultdict
from http.client import HTTPException

from tests.service.harness import NIMBLE, PATIENCE
from tests.service.traffic import Traffic
from tests.service.upstream import SERIALS

FIRST_ID = SERIALS // 2
PAUSE_S = 0.02


class Callers(Traffic):
    """Asks one server or another, and the next if that fails. `servers` has the running ones by name.

    Some events are asked about twice, or sent to the events topic too, with other answers each time.
    """

    def __init__(self, ensemble, servers, seed):
        super().__init__(ensemble, seed)
        self.servers = servers
        self.replies = defaultdict(dict)
        """By id, then by server."""
        self.attempts = defaultdict(dict)
        """By id, then by where it was sent: the `poor` answer of each attempt."""
        self._producer = ensemble.kafka.producer(request_timeout_ms=5000, **NIMBLE)

    def flow(self):
        ids = itertools.count(FIRST_ID)
        while not self.stopping.wait(PAUSE_S):
            self._play(list(itertools.islice(ids, self.random.choice((1, 1, 1, 5)))))
        assert self._producer.flush(PATIENCE) == 0

    def _play(self, ids):
        draw = self.random
        if draw.random() < 0.05:
            self._send("events", self._event(ids[0], "topic"))
        for _ in range(1 + (draw.random() < 0.1)):
            self._ask(ids)
        for id_ in ids:
            if draw.random() < 0.7:
                self._send("labels", {"id": id_, "label": int(id_ % 3 == 0), "time": 0})

    def _event(self, id_, place):
        poor = self.random.random()
        self.attempts[id_].setdefault(place, []).append(poor)
        return {"id": id_, "good": 0.8 if id_ % 3 == 0 else 0.1, "poor": poor, "serial": id_ / SERIALS, "shop": id_ % 7}

    def _ask(self, ids):
        deadline, names = time.monotonic() + PATIENCE, self.random.sample(sorted(self.servers), len(self.servers))
        for name in itertools.cycle(names):
            assert time.monotonic() < deadline, "no server answers"
            try:
                status, body = self.servers[name].request([self._event(id_, name) for id_ in ids])
            except (OSError, HTTPException):
                status, body = 503, b""
            if status == 200:
                for id_, reply in zip(ids, json.loads(body), strict=True):
                    assert self.replies[id_].setdefault(name, reply) == reply, f"{name} gave {id_} two replies"
                return
            assert status == 503, body

    def _send(self, role, value):
        self._producer.produce(self.ensemble.topic(role), json.dumps(value))


def check_replies_were_published(callers, predictions):
    """The topic has one place's reply, or else the event as it was sent to a place that gave none."""
    for id_, replies in callers.replies.items():
        published = predictions[id_]
        unanswered = [poor for place, sent in callers.attempts[id_].items() if place not in replies for poor in sent]
        assert published in replies.values() or published["experts"]["poor"] in unanswered, (
            f"{id_} was published as {published}, but the replies were {replies}"
        )
