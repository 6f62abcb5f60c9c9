"""`reweigh serve`"""

import os
from pathlib import Path
from typing import Annotated

import typer


def serve(
    config: Annotated[Path, typer.Argument(help="The ensemble's TOML file.")],
    state_dir: Annotated[
        Path | None,
        typer.Option(help="This server's own folder, on a disk that lasts.  [default: .reweigh/NAME-serve-PORT]"),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="For /v1/predict, /metrics and the probes.")] = 8080,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs REWEIGH_SERVE_TOKEN.")
    ] = "127.0.0.1",
    json_logs: Annotated[bool, typer.Option("--json-logs", help="Log one JSON object a line.")] = False,
) -> None:
    """Answer HTTP requests with predictions, beside the workers."""
    from reweigh.streams.config import load_config

    settings = load_config(config)

    from reweigh.streams.process import run_to_exit
    from reweigh.streams.serve.server import run_server

    folder = state_dir or Path(".reweigh", f"{settings.name}-serve-{port}")
    token = os.fsencode(os.environ.get("REWEIGH_SERVE_TOKEN", "")).strip() or None
    run_to_exit(lambda: run_server(settings, folder, host, port, token), json_logs)
