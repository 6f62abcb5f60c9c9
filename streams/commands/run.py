"""`reweigh run`"""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from reweigh.experts.errors import StateError, UsageError


def run(
    config: Annotated[Path, typer.Argument(help="The ensemble's TOML file.")],
    state_dir: Annotated[
        Path | None, typer.Option(help="This worker's own folder.  [default: .reweigh/NAME-PORT]")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="For the live page, /metrics and the probes.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to serve them on.")] = "127.0.0.1",
    json_logs: Annotated[bool, typer.Option("--json-logs", help="Log one JSON object a line.")] = False,
    start_from: Annotated[
        Path | None, typer.Option(help="Start a new ensemble from the state that `replay --save-state` wrote.")
    ] = None,
) -> None:
    """Run one worker. Start more to scale."""
    import asyncio

    import uvloop

    from reweigh.streams import logs
    from reweigh.streams.config import load_config

    settings = load_config(config)
    try:
        seed = start_from.read_bytes() if start_from else None
    except OSError as error:
        raise UsageError(f"--start-from: cannot read {start_from}: {error.strerror}") from None

    from reweigh.streams.kafka.worker import Worker

    async def work() -> NoReturn:
        status = 0
        try:
            await Worker(settings, state_dir or Path(".reweigh", f"{settings.name}-{port}")).run(host, port, seed)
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
        runner.run(work())
