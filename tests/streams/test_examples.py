import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from reweigh.streams.cli import app

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["fraud", "anomaly", "forecasting"])
def test_an_example_runs_as_its_readme_says(name, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES / name, tmp_path / "examples" / name)
    monkeypatch.chdir(tmp_path)
    pattern = rf"uv run python (examples/{name}/\S+)\nuv run reweigh (.*)"
    script, command = re.search(pattern, (EXAMPLES / "README.md").read_text()).groups()
    runpy.run_path(script)
    result = CliRunner().invoke(app, [*shlex.split(command), "--json"], catch_exceptions=False)
    assert "Expert" not in result.stderr, "no expert may fail or raise an alert"
    figures = json.loads(result.stdout)
    assert figures["learned"] > 0.8 * figures["events"]
    assert figures["loss"] < 1.05 * min(figures["experts"].values())
