"""The files that a replay writes."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import orjson

from reweigh.experts.errors import UsageError
from reweigh.streams.replay.run import Run

BATCH_ROWS = 20_000
FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
NUMBER = re.compile(r"[+-]\d+(\.\d+)?")
NOT_PLAIN = re.compile(r'[\s",;=+@]|^-')


def check_targets(inputs: Iterable[Path], targets: Mapping[str, Path]) -> None:
    """Before any work is done, refuse a target that cannot be written, or is an input or another target."""
    taken = dict.fromkeys(inputs, "an input")
    for option, path in targets.items():
        for other, role in taken.items():
            if os.path.realpath(path) == os.path.realpath(other) or _same_file(path, other):
                raise UsageError(f"{option} {path} would overwrite {role}; choose another path")
        writable = os.access(path, os.W_OK) if os.path.exists(path) else os.access(f"{path.parent}/", os.W_OK)
        if os.path.isdir(path) or not writable:
            raise UsageError(f"{option} {path} cannot be written; name a file in a folder that exists and allows it")
        taken[path] = f"the file of {option}"


def write(path: Path, blocks: Iterable[bytes]) -> None:
    try:
        with path.open("wb") as file:
            file.writelines(blocks)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def predictions_csv(run: Run) -> Iterator[bytes]:
    task, ids = run.stream.task, run.stream.ids
    parts = task.classes or range(task.width)
    headings = [f"prediction:{part}" for part in parts] if task.width > 1 else ["prediction"]
    yield ",".join(map(_cell, ["id", *headings, *(f"weight:{name}" for name in run.stream.experts)])).encode() + b"\n"
    for start in range(0, len(ids), BATCH_ROWS):
        batch = slice(start, start + BATCH_ROWS)
        # JSON writes the shortest digits that read back exactly, many times faster than repr.
        table = np.hstack([run.served.prediction[batch], run.served.weights[batch]])
        numbers = orjson.dumps(table, option=orjson.OPT_SERIALIZE_NUMPY).decode().replace("null", "")
        rows = zip(ids[batch], numbers[2:-2].split("],["), strict=True)
        yield "".join([f"{_cell(name) if NOT_PLAIN.search(name) else name},{row}\n" for name, row in rows]).encode()


def _cell(text: str) -> str:
    """Quote for CSV, and put an apostrophe before whatever a spreadsheet would run as a formula."""
    if FORMULA.match(text) and not NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def _same_file(one: Path, other: Path) -> bool:
    return os.path.exists(one) and os.path.exists(other) and one.samefile(other)
