"""`reweigh status`"""

import json
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from reweigh.streams.core.learner.status import Status

STALE_AFTER_S = 15


def status(
    config: Annotated[Path, typer.Argument(help="The ensemble's TOML file.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the weights and what has been learned. Needs no worker."""
    import asyncio

    from reweigh.streams.config import load_config
    from reweigh.streams.kafka.state.published import read_status

    settings = load_config(config)
    found = asyncio.run(read_status(settings))
    if found:
        print(json.dumps(_as_json(found), indent=2)) if as_json else show(settings.name, found)
    elif as_json:
        voters = [name for name in settings.experts if name not in settings.shadows]
        weights = {name: (name in voters) / len(voters) for name in settings.experts}
        print(json.dumps({"learned": 0, "weights": weights, "published_at": None}, indent=2))
    else:
        print(f"No worker of {settings.name} has run yet. Start one with `reweigh run`.")


def _as_json(status: "Status") -> dict[str, Any]:
    import msgspec

    fields = msgspec.json.decode(msgspec.json.encode(status))  # which writes NaN as null
    learner = fields.pop("learner")
    return {"weights": {name: expert["weight"] for name, expert in learner["experts"].items()}, **learner, **fields}


def show(name: str, status: "Status") -> None:
    from rich.columns import Columns
    from rich.console import Console
    from rich.table import Table

    learner, tally = status.learner, status.tally
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{name}: rule {learner.rule}, version {learner.version}", style="bold")
    table = Table("expert", "weight", "loss", "recent loss", "", box=None)
    for expert, figures in learner.experts.items():
        remark = (
            f"benched: {figures.benched}" if figures.benched else figures.alert or ("shadow" if figures.shadow else "")
        )
        table.add_row(expert, f"{figures.weight:.3f}", _number(figures.loss), _number(figures.recent_loss), remark)
    table.add_row("ensemble", "", _number(learner.loss), _number(learner.recent_loss), "", style="bold")
    console.print(table)
    console.print(f"Events: {tally.predictions:,} predicted, {learner.learned:,} learned, {tally.pending:,} pending")
    console.print(f"Labels: {tally.waiting_labels:,} waiting, {tally.corrections:,} corrected")
    console.print(
        f"Rejects: {tally.rejects:,} ({tally.rejected_events:,} events and {tally.rejected_labels:,} labels unreadable)"
    )
    saved = zip(status.kept_versions, status.kept_at, strict=False)
    kept = [f"{version} ({_clock(at)})" for version, at in saved]
    console.print("Versions to roll back to (saved, in UTC):" + ("" if kept else " none yet"))
    console.print(Columns(kept, padding=(0, 3)))
    if (age := time.time() - status.published_at) > STALE_AFTER_S:
        console.print(f"No learner has published for {age:,.0f} s. Is a worker running?", style="yellow")
    for problem in status.problems:
        style = "red" if problem.severity == "critical" else "yellow"
        console.print(f"{problem.text} Since {_clock(problem.since or 0)} UTC.", style=style, soft_wrap=True)


def _clock(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%b %d %H:%M:%S}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.5g}"
