"""Traffic that flows in the background of the fault suite."""

import random
import threading

from tests.service.harness import PATIENCE


class Traffic(threading.Thread):
    """A subclass's `flow` runs until `stopping` is set. `finish` fails if it raised."""

    def __init__(self, ensemble, seed):
        super().__init__(daemon=True)
        self.ensemble, self.random = ensemble, random.Random(seed)
        self.stopping = threading.Event()
        self.failure = None

    def run(self):
        try:
            self.flow()
        except Exception as error:
            self.failure = error

    def finish(self):
        self.stopping.set()
        self.join(2 * PATIENCE)
        assert not self.is_alive()
        assert not self.failure, self.failure
