"""`reweigh` with one safeguard patched out, to show that the fault suite would notice its loss.

python sabotage.py SAFEGUARD run CONFIG ...
"""

import sys
import uuid


def remove_fencing():
    """Every producer gets a transactional id of its own, so none can shut out the one before it."""
    from reweigh.streams.kafka.client import writer
    from reweigh.streams.kafka.client.writer import Writer

    # Nobody aborts a paused worker's open transaction now, so it would hold up readers past the suite's patience.
    writer.TRANSACTION_TIMEOUT_MS = 15_000
    make = Writer.__init__

    def unfenced(self, options, batch_bytes, transactional_id=None, *rest):
        make(self, options, batch_bytes, transactional_id and f"{transactional_id}-{uuid.uuid4()}", *rest)

    Writer.__init__ = unfenced


def remove_the_gap_check():
    """A stage takes whatever span reaches it, wherever that starts."""
    from reweigh.streams.kafka.agents.stage import Stage

    assert Stage.follows_on
    Stage.follows_on = lambda self, span: span.partition in self.expected and span.partition in self.assigned


def remove_the_new_epoch():
    """A request that got no answer is sent again by the same producer, as aiokafka's own would send it."""
    from aiokafka.errors import RequestTimedOutError

    from reweigh.streams.kafka.client import writer

    assert writer.NoAnswer
    writer.NoAnswer = RequestTimedOutError


REMOVALS = {"fencing": remove_fencing, "the gap check": remove_the_gap_check, "the new epoch": remove_the_new_epoch}


def command(safeguard):
    return (sys.executable, "-P", __file__, safeguard)


if __name__ == "__main__":
    from reweigh.streams.cli import main

    REMOVALS[sys.argv.pop(1)]()
    main()
