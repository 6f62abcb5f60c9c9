"""Calling `reweigh replay` in this process, on simulated logs."""

import csv
import io
import json
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import numpy as np

from reweigh.streams.cli import main


def replay(*arguments):
    """Return the exit code, standard output and standard error."""
    out, err, code = io.StringIO(), io.StringIO(), None
    with patch("sys.argv", ["reweigh", "replay", *map(str, arguments)]), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            code = stop.code
    return code, out.getvalue(), err.getvalue()


def results(*arguments):
    code, out, err = replay(*arguments, "--json")
    assert code == 0, err
    return json.loads(out)


def simulate(count=400, noise=(("good", 0.05), ("fair", 0.2), ("poor", 0.5))):
    """Return the rows of a binary log, a minute apart."""
    random = np.random.default_rng(0)
    chance = random.beta(0.5, 1, count)
    columns = {
        "id": range(count),
        "time": 1767225600 + 60 * np.arange(count),
        "label": 1 * (random.random(count) < chance),
    }
    columns |= {name: (chance + random.normal(0, size, count)).clip(0, 1) for name, size in noise}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def save(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
        writer.writeheader()
        writer.writerows(rows)
    return path


def load(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
