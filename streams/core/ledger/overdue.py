"""What is kept past its ttl while a server may hold replies that concern it.

Events expire on time whatever a server does. But a waiting label may belong to one of its replies, and so it goes on
waiting. And a reply may repeat an event that has expired, so that event's id and stamp are remembered.
"""

import math

import numpy as np

from reweigh.experts.formats import RowFormat
from reweigh.experts.lifecycle import JoinState
from reweigh.streams.core.ledger.keyed_state import Changes, KeyedState, Store
from reweigh.streams.core.ledger.timers import DUE_PER_BATCH, TimerIndex
from reweigh.streams.core.rows import ReplyRows

_STAMPS = RowFormat[list[float]]("an expired event's stamp", list[float])


class Overdue:
    def __init__(self, store: Store, ttl: float) -> None:
        self.timers = TimerIndex(store, b"E", width=1.0)
        self._expired = KeyedState[list[float]](store, b"e", list, _STAMPS)
        self._ttl = ttl

    def keep(self, states: dict[bytes, JoinState], held_back: float, horizon: float) -> None:
        """Call before these states expire. What is stamped after `held_back` and up to `horizon` is kept."""
        if held_back >= horizon:
            return
        with self._expired.edit(states) as expired:
            for key, state in states.items():
                events = [event.stamp for event in state.events if held_back < event.stamp <= horizon]
                labels = [label.stamp for label in state.waiting if held_back < label.stamp <= horizon]
                expired[key] += events
                for stamp in events + labels:
                    self.timers.add(stamp, key)

    def release(self, held_back: float, changes: Changes) -> list[bytes]:
        """Forget the events that no reply can repeat. Return the ids whose labels may have waited long enough."""
        if keys := self.timers.due(held_back, DUE_PER_BATCH, changes):
            with self._expired.edit(keys) as expired:
                for stamps in expired.values():
                    stamps[:] = [stamp for stamp in stamps if stamp > held_back]
        return keys

    def without_repeats(self, replies: ReplyRows) -> ReplyRows:
        if self.timers.earliest == math.inf:
            return replies
        pairs = zip(replies.stamp.tolist(), self._expired.read(replies.key), strict=True)
        return replies.where(np.array([all(abs(own - old) > self._ttl for old in expired) for own, expired in pairs]))

    def flush(self, changes: Changes) -> None:
        self._expired.flush(changes)
