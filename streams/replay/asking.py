"""Asking a config's experts about a file's rows."""

import asyncio
from collections.abc import Callable

import numpy as np

from reweigh.experts.adapters.health import Health
from reweigh.experts.adapters.panel import Panel
from reweigh.experts.errors import UsageError
from reweigh.experts.learning.outcomes import Floats
from reweigh.streams.config import Config
from reweigh.streams.files.log import Log, Roles
from reweigh.streams.files.rows import class_columns, read_events
from reweigh.streams.files.table import Positions, Table


def ask_panel(
    table: Table, roles: Roles, log: Log, config: Config, rows: Positions, progress: Callable[[float], None]
) -> tuple[Floats, dict[str, Health]]:
    """Ask about these rows, in this order. What a topic expert answered is read from the column of its name."""
    experts = {
        name: expert.model_copy(update={"topic": None, "field": name}) if expert.topic else expert
        for name, expert in config.experts.items()
    }
    for name, expert in experts.items():
        if expert.field and not table.find(expert.field) and not class_columns(table, expert.field, config.classes):
            raise UsageError(
                f"{table.path} has no column {expert.field!r} with the answers of experts.{name}; "
                "add it, or list the other experts in --experts"
            )
    batches = read_events(table, roles, log, config.model_copy(update={"experts": experts}), rows)
    answers = np.empty((len(rows), len(experts), config.target.width))

    async def ask() -> dict[str, Health]:
        panel = Panel(config.target, experts, config.folder)
        try:
            done = 0
            for batch in batches:
                answers[done : done + len(batch)] = await panel.ask(batch)
                done += len(batch)
                progress(done / len(rows))
            return panel.health()
        finally:
            await panel.close()

    return answers, asyncio.run(ask())
