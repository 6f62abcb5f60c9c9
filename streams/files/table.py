"""A file's columns, read on demand as text, numbers or times."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import duckdb
import numpy as np
from numpy.typing import NDArray

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.steps import Floats
from reweigh.streams.files.loading import load
from reweigh.streams.files.spelling import MACROS

Kind = Literal["number", "boolean", "list", "text", "empty"]
Flags = NDArray[np.bool_]
Positions = NDArray[np.intp]

INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.\d+")
"""What pandas and R call a column that has no name."""
KIND_SAMPLE = 10_000
BATCH_ROWS = 2048


def plain(name: str) -> str:
    """Spell `Label Time`, `label-time` and `labelTime` alike."""
    return re.sub(r"[\s_-]+", "", name).casefold()


@contextmanager
def open_table(path: Path) -> Iterator["Table"]:
    with TemporaryDirectory(prefix="reweigh-") as folder:
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": folder,
        }
        with duckdb.connect(config=settings) as database:
            database.execute("set enable_progress_bar = false; set global TimeZone = 'UTC';" + MACROS)
            try:
                yield Table(database, path, load(database, path, Path(folder)))
            except RuntimeError as error:
                if str(error) == "Query interrupted":  # DuckDB's word for Ctrl-C.
                    raise KeyboardInterrupt from None
                raise


class Table:
    """Rows are in the file's order, and messages count them from 1, without the header and empty rows."""

    def __init__(self, database: duckdb.DuckDBPyConnection, path: Path, columns: list[tuple[str, str]]) -> None:
        self.path = path
        self._database = database
        self._cells: dict[str, str] = {}
        self._pointers = {name: pointer for name, pointer in columns if pointer}
        for position, (name, _) in enumerate(columns):
            if name in self._cells:
                raise UsageError(f"{path} has two columns named {name!r}; rename or remove one")
            if not INDEX_NAME.fullmatch(name):
                self._cells[name] = f"c{position}"
        self.rows: int = self._one("count(*)")[0]
        if not self.rows:
            raise UsageError(f"{path} has a header but no rows")

    @property
    def columns(self) -> list[str]:
        """Nested fields are named as in the config: `scores.rules`."""
        return list(self._cells)

    def find(self, name: str) -> str | None:
        """Return the column of this name, whatever its case and spacing."""
        if name in self._cells:
            return name
        found = [column for column in self._cells if plain(column) == plain(name)]
        if len(found) > 1:
            raise UsageError(f"{self.path}: both {found[0]!r} and {found[1]!r} could be {name!r}; rename one")
        return found[0] if found else None

    def kind(self, column: str) -> Kind:
        """Say what most of a column's first cells hold, blanks aside."""
        cell = self._cells[column]
        sample = f"(select {cell} from cells where {cell} is not null limit {KIND_SAMPLE})"
        if self._one(f"count_if(isfinite(try_cast({cell} as double))) * 2 > count(*)", sample)[0]:
            return "number"
        filled, numbers, truths, lists = self._one(
            f"""count(*), count(coalesce(try_cast({cell} as double), with_point({cell}), with_comma({cell}))),
            count(truth({cell})), count_if({cell} like '[%]')""",
            f"(select {cell} from cells where not is_blank({cell}) limit {KIND_SAMPLE})",
        )
        if not filled:
            return "empty"
        if numbers * 2 >= filled:
            return "number"
        return "boolean" if truths == filled else "list" if lists == filled else "text"

    def texts(self, column: str) -> list[str | None]:
        """Return the cells as they are written."""
        return self._array(self._cells[column]).tolist()

    def cell(self, column: str, row: int) -> str | None:
        return self._one(self._cells[column], f"cells where rowid = {row}")[0]

    def blank(self, columns: list[str]) -> Flags:
        """Return which rows are blank in all these columns."""
        return self._array(" and ".join(f"is_blank({self._cells[column]})" for column in columns) or "true")

    def says(self, column: str, word: str) -> Flags:
        """Return which cells are this lower-case word. JSON's null is the word `null`."""
        if word == "null" and self._pointers:
            return self._array("coalesce(json_type(json, ?) = 'NULL', false)", self._pointers[column])
        return self._array(f"coalesce(lower({self._cells[column]}) = ?, false)", word)

    def numbers(self, column: str, *, skip: Flags | None = None) -> Floats:
        """Return NaN for blanks and for the rows to skip. True and false are 1 and 0."""
        if (values := self._plain_numbers(column)) is not None:
            return values
        expression = f"coalesce({self._number(column)}, truth({self._cells[column]}))"
        return self._checked(column, expression, "is not a number; correct it or leave it blank", skip)

    def vectors(self, column: str, length: int, *, skip: Flags | None = None) -> Floats:
        """Read cells such as `[1.5, 2]`, into the shape (rows, length)."""
        vector = f"try_cast({self._cells[column]} as double[{length}])"
        problem = f"is not a list of {length} numbers; correct it or leave it blank"
        return np.column_stack([self._checked(column, f"{vector}[{k + 1}]", problem, skip) for k in range(length)])

    def times(self, column: str) -> Floats:
        """Return epoch seconds, and NaN for blanks. A date with no zone is in UTC."""
        cell = self._cells[column]
        problem = "is not a time; write epoch seconds or ISO 8601, such as 2026-01-31T12:00:00Z"
        (compact,) = self._one(
            rf"bool_and(regexp_full_match({cell}, '(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])'))",
            f"(select {cell} from cells where not is_blank({cell}) limit {KIND_SAMPLE})",
        )
        usual = "null::double" if compact else f"coalesce(from_epoch({self._number(column)}), from_iso({cell}))"
        times = self._array(f"if(is_blank({cell}), 'nan'::double, {usual})")
        if not np.ma.is_masked(times):
            if _spreadsheet_days(times):
                raise self.error(column, int(np.nanargmin(times)), "looks like a spreadsheet's day; write ISO 8601")
            return np.asarray(times)
        by_day, by_month = (f"coalesce({usual}, {order}({cell}))" for order in ("day_first", "month_first"))
        days, months, differing = self._one(
            f"count({by_day}), count({by_month}), min(rowid) filter ({by_day} != {by_month})",
            f"cells where {usual} is null and not is_blank({cell})",
        )
        if days == months and differing is not None:
            raise self.error(column, differing, "could have the day or the month first; write dates as 2026-01-31")
        return self._checked(column, by_day if days >= months else by_month, problem, None)

    def records(self, rows: Positions, names: Mapping[str, str | None]) -> Iterator[list[dict[str, Any]]]:
        """Yield these rows as dicts, in batches. `names` renames columns; one renamed to None is left out."""
        kept = {name: column for column in self._cells if (name := names.get(column, column))}
        selection = "json" if self._pointers else ", ".join(map(self._typed, kept.values())) or "null"
        with self._database.cursor() as cursor:
            cursor.register("wanted", {"row": rows, "place": np.arange(len(rows))})
            cursor.execute(f"select {selection} from wanted join cells on cells.rowid = wanted.row order by place")
            while batch := cursor.fetchmany(BATCH_ROWS):
                if self._pointers:
                    yield [_renamed(json.loads(text, parse_constant=lambda _: None), names) for (text,) in batch]
                else:
                    yield [dict(zip(kept, values, strict=False)) for values in batch]

    def error(self, column: str, row: int, problem: str) -> UsageError:
        written = self.cell(column, row)
        shown = "a blank" if written is None else repr(written[:60])
        return UsageError(f"{self.path}: row {row + 1}, column {column!r}: {shown} {problem}")

    def _typed(self, column: str) -> str:
        """Give a CSV's cell the type that it would have in JSON. Codes such as 007, and card numbers, stay text."""
        cell, kind = self._cells[column], self.kind(column)
        if kind in ("text", "empty"):
            return cell if kind == "text" else "null"
        if kind != "number":
            return f"truth({cell})::boolean" if kind == "boolean" else f"try_cast({cell} as double[])"
        number = self._number(column)
        coded, whole, clean = self._one(
            rf"""bool_or(regexp_matches({cell}, '^0\d|^\d{{19,}}$|\d_')),
            bool_and(is_blank({cell}) or regexp_full_match({cell}, '-?\d{{1,18}}')),
            bool_and({cell} is null or coalesce(isfinite({number}), false))"""
        )
        if coded or whole:
            return cell if coded else f"try_cast({cell} as bigint)"
        if clean:
            return number
        either = "union(number double, text text)"
        return f"""case when isfinite({number}) then {number}::{either}
            when {number} is null and not is_blank({cell}) then {cell}::{either} end"""

    def _plain_numbers(self, column: str) -> Floats | None:
        """Most columns need only a cast, which is far quicker than trying each spelling."""
        if self._marks:
            return None
        cell = self._cells[column]
        values = self._array(f"if({cell} is null, 'nan'::double, try_cast({cell} as double))")
        return None if np.ma.is_masked(values) else np.asarray(values)

    def _number(self, column: str) -> str:
        cell = self._cells[column]
        with_point = f"coalesce(try_cast({cell} as double), with_point({cell}))"
        if not self._marks:
            return with_point
        marks = {self._marks[column]} - {""} or set(self._marks.values()) - {""}
        if len(marks) != 1:
            (row,) = self._one(f"min(rowid) filter (with_point({cell}) != with_comma({cell}))")
            if row is not None:
                raise self.error(column, row, "could have decimals or thousands; write it with no thousands separator")
        return f"with_comma({cell})" if marks == {","} else with_point

    @cached_property
    def _marks(self) -> dict[str, str]:
        """Each column's decimal mark, where its own cells settle it. Empty if no number has a comma in it."""
        cells = self._cells.values()
        commas = self._one(", ".join(f"bool_or(contains({cell}, ','))" for cell in cells))
        suspects = compress(cells, commas)
        if not any(
            self._one(f"count(coalesce(with_point({c}), with_comma({c}))) filter (',' in {c})")[0] for c in suspects
        ):
            return {}
        leads = self._one(", ".join(f"sign(count(with_point({cell})) - count(with_comma({cell})))" for cell in cells))
        return {column: {1: ".", 0: "", -1: ","}[lead] for column, lead in zip(self._cells, leads, strict=True)}

    def _checked(self, column: str, expression: str, problem: str, skip: Flags | None) -> Floats:
        values = self._array(f"if(is_blank({self._cells[column]}), 'nan'::double, {expression})")
        unread = np.ma.getmaskarray(values) if skip is None else np.ma.getmaskarray(values) & ~skip
        if unread.any():
            raise self.error(column, int(unread.argmax()), problem)
        return np.ma.filled(values, np.nan)

    def _array(self, expression: str, *parameters: str) -> Any:
        return self._database.execute(f"select {expression} as value from cells", parameters).fetchnumpy()["value"]

    def _one(self, selection: str, source: str = "cells") -> tuple[Any, ...]:
        return self._database.execute(f"select {selection} from {source}").fetchall()[0]


def _spreadsheet_days(times: Floats) -> bool:
    """Say whether all times are a spreadsheet's numbers for the years 2000 to 2049, some with a time of day."""
    return not ((times < 36526) | (times >= 54789)).any() and bool((times % 1 > 0).any())


def _renamed(record: dict[str, Any], names: Mapping[str, str | None]) -> dict[str, Any]:
    for old, new in names.items():
        if old in record:
            value = record.pop(old)
            if new:
                record[new] = value
    return record
