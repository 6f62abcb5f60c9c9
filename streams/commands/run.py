"""`reweigh run`"""

from pathlib import Path
from typing import Annotated

import typer

from reweigh.experts.errors import UsageError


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
    from reweigh.streams.config import load_config

    settings = load_config(config)
    try:
        seed = start_from.read_bytes() if start_from else None
    except OSError as error:
        raise UsageError(f"--start-from: cannot read {start_from}: {error.strerror}") from None

    from reweigh.streams.kafka.worker import Worker
    from reweigh.streams.process import run_to_exit

    folder = state_dir or Path(".reweigh", f"{settings.name}-{port}")
    run_to_exit(lambda: Worker(settings, folder).run(host, port, seed), json_logs)
