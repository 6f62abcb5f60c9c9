"""The options that say how a file is laid out, which `replay`, `feed` and `init` share."""

import inspect
import shlex
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from reweigh.experts.errors import UsageError
from reweigh.streams.files.options import Ambiguous, FileOptions


def _column(meaning: str) -> Any:
    return Option(metavar="COLUMN", help=f"The column that holds {meaning}.")


def _file_options(
    id: Annotated[str | None, _column("the event's id")] = None,
    time: Annotated[str | None, _column("when the event was predicted")] = None,
    segment: Annotated[str | None, _column("the segment, such as a country or a series")] = None,
    label: Annotated[str | None, _column("the truth")] = None,
    label_time: Annotated[str | None, _column("when the label arrived")] = None,
    label_weight: Annotated[str | None, _column("how much the label counts")] = None,
    labels: Annotated[Path | None, Option(metavar="FILE", help="The labels' own file, joined by id.")] = None,
    positive: Annotated[list[str] | None, Option(metavar="VALUE", help="A label that means 1. Repeatable.")] = None,
    negative: Annotated[
        list[str] | None, Option(metavar="VALUE", help="A label that means 0, if there are several. Repeatable.")
    ] = None,
    long: Annotated[
        str | None, Option(metavar="EXPERT_COLUMN,ANSWER_COLUMN", help="There is a row for each expert and event.")
    ] = None,
    missing: Annotated[
        list[str] | None, Option(metavar="VALUE", help="A code for a blank, such as -9999. Repeatable.")
    ] = None,
    time_format: Annotated[str | None, Option(metavar="FORMAT", help="How times are written, as for strptime.")] = None,
    delay_rows: Annotated[
        int | None, Option(metavar="N", help="Rows are in order, and a label is known N rows after its own.")
    ] = None,
) -> FileOptions:
    expert, _, answer = (long or "").partition(",")
    if long is not None and not (expert and answer):
        raise UsageError("--long takes two columns, as in --long model,value")
    if delay_rows is not None and not 0 <= delay_rows <= 10**9:
        raise UsageError("--delay-rows must be from 0 to 1,000,000,000, as in --delay-rows 1")
    if both := set(positive or ()) & set(negative or ()):
        raise UsageError(f"{both.pop()!r} is both --positive and --negative; keep one")
    if negative and not positive:
        raise UsageError("--negative needs --positive: the label that means 1")
    return FileOptions(
        id=id,
        time=time,
        segment=segment,
        label=label,
        label_time=label_time,
        label_weight=label_weight,
        labels=labels,
        positive=tuple(positive or ()),
        negative=tuple(negative or ()),
        long=(expert.strip(), answer.strip()) if long else None,
        missing=tuple(missing or ()),
        time_format=time_format,
        delay_rows=delay_rows,
    )


def reads_a_file(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the shared options as its parameter `options`, and end its doubts with a line to try."""
    shared = inspect.signature(_file_options).parameters
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "options"]

    @wraps(command)
    def run(**given: Any) -> None:
        try:
            command(options=_file_options(**{name: given.pop(name) for name in shared}), **given)
        except Ambiguous as doubt:
            line = shlex.join(["reweigh", *sys.argv[1:], *doubt.options])
            raise UsageError(f"{doubt}. Try: {line if line.isprintable() else ascii(line)}") from None

    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
