"""Loading a file into DuckDB as one table, `cells`, of text: c0, c1, … and, unless it is a CSV, each row's `json`.

DuckDB sees only a private copy under a fixed name, so a user's path is never read as a glob, a URL or SQL.
"""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, Any

import duckdb
from duckdb import DuckDBPyConnection

from reweigh.experts.errors import UsageError
from reweigh.streams.files.header import find_header

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_UNPACKED_BYTES = 16 * 2**30
MAX_COLUMNS = 5000
MAX_LINE_BYTES = 2**21
MAX_NESTING = 64
BLOCK_BYTES = 2**20
JSON_START = re.compile(r'([^\n]*\n)??\s*(\[\s*)?\{\s*["}]')
"""An object on the second line counts too, so that a stray first line is reported as the fault that it is."""
DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, zstd.ZstdError)

Column = tuple[str, str]
"""A name, and its JSON pointer, which is empty in a CSV."""


def load(database: DuckDBPyConnection, path: Path, folder: Path) -> list[Column]:
    copy = folder / "rows"
    try:
        with ExitStack() as stack:
            source = io.BufferedReader(_unpacked(path, stack))
            if source.peek(4).startswith(b"PAR1"):
                with copy.open("wb") as parquet:
                    _copy(source, parquet, path)
                return _load_parquet(database, copy, path)
            with copy.open("w", encoding="utf-8", newline="") as text:
                _copy(io.TextIOWrapper(source, encoding="utf-8-sig"), text, path)
        with copy.open(encoding="utf-8") as text:
            head = text.read(MAX_LINE_BYTES)
        if not head.strip():
            raise UsageError(f"{path} is empty")
        if JSON_START.match(head):
            layout = "array" if head.lstrip().startswith("[") else "newline_delimited"
            return _load_json(database, f"from read_json_objects(?, format = '{layout}')", copy, path)
        return _load_csv(database, head, copy, path)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text or Parquet; save it as CSV in UTF-8") from None
    except DAMAGED as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    except duckdb.Error as error:
        cause = str(error).split("\n")[0].split("Error: ", 1)[-1].replace(str(copy), str(path))
        raise UsageError(f"cannot read {path}: {cause}") from None


def _unpacked(path: Path, stack: ExitStack) -> Any:
    file = stack.enter_context(path.open("rb"))
    magic = file.peek(10)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if magic.startswith(b"BZh") and magic[4:10] == b"1AY&SY":
        return bz2.BZ2File(file)
    if magic.startswith(b"\xfd7zXZ"):
        return lzma.LZMAFile(file)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        return zstd.ZstdFile(file)
    if magic.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(file)
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(members) != 1:
            raise UsageError(f"{path} is a workbook or an archive of several files; save the table as one CSV")
        try:
            return stack.enter_context(archive.open(members[0]))
        except RuntimeError:
            raise UsageError(f"{path} has a password or an unusual compression; unpack it first") from None
    return file


def _copy(source: IO[Any], target: IO[Any], path: Path) -> None:
    size = 0
    while block := source.read(BLOCK_BYTES):
        size += target.write(block)
        if size > MAX_UNPACKED_BYTES:
            raise UsageError(f"{path} is over {MAX_UNPACKED_BYTES >> 30} GiB unpacked; use a part of it")


def _load_csv(database: DuckDBPyConnection, head: str, copy: Path, path: Path) -> list[Column]:
    header = find_header(head)
    if header is None:
        raise UsageError(f"{path} has no header row; start it with the columns' names, as in id,time,label,model_a")
    _check_width(len(header.names), path)
    with copy.open("r+b") as file:  # Blank out the title and the header, so that no quote in them can swallow a row.
        above = b"".join(islice(file, header.lines))
        file.seek(0)
        file.write(re.sub(rb"[^\n]", b" ", above))
    cells = [f"c{position}" for position in range(len(header.names))]
    types = ", ".join(f"{cell}: 'text'" for cell in cells)
    database.execute(
        f"""create table cells as
        from (
            select nullif(trim(columns('.*')), '') as "\\0"
            from read_csv(?, auto_detect = false, header = false, skip = ?, delim = ?, quote = '"', escape = '"',
                columns = {{{types}}}, max_line_size = {MAX_LINE_BYTES}, store_rejects = true)
        ) where coalesce({", ".join(cells)}) is not null""",
        [str(copy), header.lines, header.delimiter],
    )
    fault = database.execute(
        r"""select line, error_type::text from reject_errors
        where regexp_matches(csv_line, '[^\s,;|]') order by line limit 1"""
    ).fetchone()
    if fault:
        causes = {
            "MISSING COLUMNS": f"has fewer cells than the header's {len(cells)}; complete it or remove it",
            "TOO MANY COLUMNS": f"has more cells than the header's {len(cells)}; quote any cell with a separator in it",
            "UNQUOTED VALUE": "has a quote that is not closed; double any quote inside a quoted cell",
        }
        raise UsageError(f"{path}: line {fault[0]} {causes.get(fault[1], f'cannot be read: {fault[1].lower()}')}")
    return [(name, "") for name in header.names]


def _load_parquet(database: DuckDBPyConnection, copy: Path, path: Path) -> list[Column]:
    """Nested columns are read as JSON is. Flat ones are cast, which is three times quicker."""
    schema = database.execute("describe from read_parquet(?)", [str(copy)]).fetchall()
    if any(kind.startswith(("STRUCT", "MAP", "JSON")) for _, kind, *_ in schema):
        return _load_json(database, "select to_json(_row) as json from read_parquet(?) _row", copy, path)
    _check_width(len(schema), path)
    cells = ", ".join(
        f"nullif(#{k + 1}{'::double' if kind == 'FLOAT' else ''}::text, '') as c{k}"
        for k, (_, kind, *_) in enumerate(schema)
    )
    database.execute(
        f"create table cells as select to_json(_row) as json, {cells} from read_parquet(?) _row", [str(copy)]
    )
    return list(_leaves({name: None for name, *_ in schema}, ()))


def _load_json(database: DuckDBPyConnection, rows: str, copy: Path, path: Path) -> list[Column]:
    database.execute(f"create table objects as {rows}", [str(copy)])
    _check_objects(database, path)
    ((structure,),) = database.execute("select json_group_structure(json) from objects").fetchall()
    columns = list(_leaves(json.loads(structure or "{}"), ()))
    _check_width(len(columns), path)
    if not columns:
        raise UsageError(f"{path} has no rows")
    cells = ", ".join(f"nullif(found[{k + 1}], '') as c{k}" for k in range(len(columns)))
    database.execute(
        f"""create table cells as
        select json, {cells}
        from (select json, json_extract_string(json, ?) as found from objects where json::text != '{{}}')""",
        [[pointer for _, pointer in columns]],
    )
    database.execute("drop table objects")
    return columns


def _check_objects(database: DuckDBPyConnection, path: Path) -> None:
    """Refuse rows that are no objects, and nesting that DuckDB would follow by recursion."""
    fault = database.execute("select rowid + 1 from objects where not prefix(json, '{') limit 1").fetchone()
    if fault:
        raise UsageError(f"{path}: row {fault[0]} is not a JSON object; write one object a line")
    database.execute(
        r"""select rowid + 1, regexp_replace(json::text, '"(\\.|[^"\\])*"|[^][{}"]+', '', 'g') from objects
        where strlen(json) - strlen(replace(replace(json::text, '{', ''), '[', '')) > ?""",
        [MAX_NESTING],
    )
    while row := database.fetchone():
        if max(accumulate(1 if bracket in "[{" else -1 for bracket in row[1])) > MAX_NESTING:
            raise UsageError(f"{path}: row {row[0]} is nested more than {MAX_NESTING} deep; flatten it")


def _leaves(structure: dict[str, Any], above: tuple[str, ...]) -> Iterator[Column]:
    for key, inner in structure.items():
        keys = (*above, key)
        if isinstance(inner, dict):
            yield from _leaves(inner, keys)
        else:
            yield ".".join(keys), "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)


def _check_width(columns: int, path: Path) -> None:
    if columns > MAX_COLUMNS:
        raise UsageError(f"{path} has {columns:,} columns; keep at most {MAX_COLUMNS:,}")
