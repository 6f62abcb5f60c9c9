import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer


def broker(
    folder: Annotated[Path, typer.Option("--dir", help="Where it keeps its data.")] = Path(".reweigh/kafka"),
    port: Annotated[int, typer.Option(min=1, max=65535, help="Its port on 127.0.0.1.")] = 9092,
) -> None:
    """Run a one-node Apache Kafka on loopback, until Ctrl-C. It needs Java 17 or later."""
    from reweigh.streams.broker import Broker

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Starting Kafka. The first start on a machine downloads it (44 MB).", flush=True)
    with suppress(KeyboardInterrupt), Broker(folder, port) as kafka:
        print(f"Kafka is ready on {kafka.address}, with its data in {kafka.folder}. Ctrl-C stops it.", flush=True)
        kafka.watch()
