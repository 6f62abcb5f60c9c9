import asyncio
import textwrap

import pytest

from reweigh.experts.adapters.kinds.registry import expert_settings
from reweigh.experts.adapters.panel import Panel
from reweigh.experts.task import Task
from reweigh.experts.usercode import load_reference

BINARY = Task("binary")


class Bench:
    """Panels in a folder of their own, on one event loop."""

    def __init__(self, folder, runner):
        self.folder = folder
        self.run = runner.run
        self.panels = []

    def write(self, code, name="models.py"):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(code))

    def peek(self, name):
        return load_reference(f"models.py:{name}", self.folder)

    def panel(self, task=BINARY, shadow_wait=None, **experts):
        settings = {name: expert_settings(keys) for name, keys in experts.items()}
        self.panels.append(Panel(task, settings, self.folder, shadow_wait))
        return self.panels[-1]

    def ask(self, panel, events):
        """Each expert's answers, with None where it sleeps."""
        answers = self.run(panel.ask(events)).transpose(1, 0, 2).tolist()
        shown = [[None if row[0] != row[0] else row if row[1:] else row[0] for row in rows] for rows in answers]
        return dict(zip(panel.health(), shown, strict=True))

    def ask_until_answered(self, panel, event, name):
        for _ in range(400):
            if (answer := self.ask(panel, [event])[name][0]) is not None:
                return answer
            self.run(asyncio.sleep(0.05))
        raise AssertionError(f"{name} never woke: {panel.health()[name]}")


@pytest.fixture
def bench(tmp_path):
    with asyncio.Runner() as runner:
        bench = Bench(tmp_path, runner)
        yield bench
        for panel in bench.panels:
            runner.run(panel.close())
