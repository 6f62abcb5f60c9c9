"""Running a worker or a server as the whole life of a process."""

import asyncio
import logging
import os
import sys
from collections.abc import Awaitable, Callable
from typing import NoReturn

import uvloop

from reweigh.experts.errors import StateError, UsageError
from reweigh.streams import logs


def run_to_exit(work: Callable[[], Awaitable[None]], json_logs: bool) -> None:
    async def watched() -> NoReturn:
        status = 0
        try:
            await work()
        except (UsageError, StateError) as error:
            logging.getLogger("reweigh").error("%s", error)
            status = 2 if isinstance(error, UsageError) else 1
        except Exception:
            logging.getLogger("reweigh").exception("Stopping after an unexpected error. Nothing is lost; start again")
            status = 1
        # Faust's thread, a hung expert or a producer that is retrying could each keep the process alive for minutes.
        sys.stdout.flush()
        os._exit(status)

    logs.configure(logs.JsonLines() if json_logs else logs.PLAIN)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(watched())
