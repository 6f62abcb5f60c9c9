"""Asking a config's experts about a file's rows."""

import asyncio
from collections.abc import Callable

import numpy as np

from reweigh.experts.adapters.health import Health
from reweigh.experts.adapters.kinds.field import FieldSettings
from reweigh.experts.adapters.kinds.topic import TopicSettings
from reweigh.experts.adapters.panel import Panel
from reweigh.experts.adapters.settings import ExpertSettings, ModelSettings
from reweigh.experts.errors import UsageError
from reweigh.experts.learning.steps import Floats
from reweigh.streams.config import Config
from reweigh.streams.files.log import Log
from reweigh.streams.files.rows import class_columns, read_events
from reweigh.streams.files.source import LogSource
from reweigh.streams.files.table import Positions

TIMEOUT = 30.0
"""There is no latency to protect, and a model that is slow to warm up should not sleep through the file."""


def ask_panel(
    source: LogSource, log: Log, config: Config, rows: Positions, progress: Callable[[float], None]
) -> tuple[Floats, dict[str, Health]]:
    """Ask about these rows, in this order."""
    experts = {name: _for_a_file(name, expert) for name, expert in config.experts.items()}
    table, config = source.table, config.model_copy(update={"experts": experts})
    for name, expert in config.field_experts.items():
        if not table.find(expert.field) and not class_columns(table, expert.field, config.classes):
            raise UsageError(
                f"{table.path} has no column {expert.field!r} with the answers of experts.{name}; "
                "add it, or list the other experts in --experts"
            )
    batches = read_events(source, log, config, rows)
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


def _for_a_file(name: str, expert: ExpertSettings) -> ExpertSettings:
    """What a topic expert answered is read from the column of its name."""
    if isinstance(expert, TopicSettings):
        shared = expert.model_fields_set & ExpertSettings.model_fields.keys()
        return FieldSettings(field=name, **{key: getattr(expert, key) for key in shared})
    if isinstance(expert, ModelSettings) and "timeout" not in expert.model_fields_set:
        return expert.model_copy(update={"timeout": TIMEOUT})
    return expert
