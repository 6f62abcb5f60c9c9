"""Small files that would take all of the machine are refused, under a cap on memory and CPU time."""

import gzip
import io
import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import duckdb
import openpyxl
import pytest

from tests.streams.replaying import save, simulate

ROOT = Path(__file__).parents[2]
CAPPED = """
import json, os, resource, sys
import reweigh.streams.replay.report
from tests.streams.replaying import replay

for path in sys.argv[1:]:
    if not os.fork():
        resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
        resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
        code, _, message = replay(path, "--delay", "1h")
        print(json.dumps([code, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, message]), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, path
"""
GROWTH = "unpacks to over 200 times its size"


def parquet(selection):
    def write(path):
        options = (
            "format parquet, compression zstd, row_group_size 100000000, string_dictionary_page_size_limit 9999999"
        )
        duckdb.connect().execute(f"copy ({selection}) to '{path}' ({options})")

    return write


def content(data):
    return lambda path: path.write_bytes(data())


def workbook(rows):
    """Put this XML into a real workbook's sheet."""

    def write(path):
        openpyxl.Workbook().save(blank := io.BytesIO())
        with zipfile.ZipFile(blank) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
            for name in source.namelist():
                xml = source.read(name).replace(b"<sheetData></sheetData>", b"<sheetData/>")
                xml = xml.replace(b"<sheetData />", b"<sheetData/>")
                target.writestr(name, xml.replace(b"<sheetData/>", b"<sheetData>%s</sheetData>" % rows()))

    return write


def wide(cell):
    return ("time,label," + ",".join(f"m{k}" for k in range(4900)) + f"\n1,1{f',{cell}' * 4900}" * 20).encode()


BOMBS = {
    "rows.parquet": (parquet("select 1 as time, 1 as label, 0.5 as a from range(5_000_000)"), GROWTH),
    "list.parquet": (parquet("select 1 as time, 1 as label, repeat([0], 5_000_000) as a"), GROWTH),
    "text.parquet": (parquet("select 1 as time, 1 as label, repeat('x', 100_000) as a from range(2000)"), GROWTH),
    "nested.parquet": (parquet("select {'a': [map {'k': repeat('x', 100_000)}]} as b from range(2000)"), GROWTH),
    "line.gz": (content(lambda: gzip.compress(b"x" * 2**24) * 256), GROWTH),
    "rows.gz": (content(lambda: gzip.compress(b"1,1,1\n" * 2**21) * 256), GROWTH),
    "line.csv": (content(lambda: b"x," * 2**21), "line 1 is over 2 MiB"),
    "later line.csv": (content(lambda: b"time,label,a\n1,1,1\n1,1," + b"x" * 2**23), "line 3 is over 2 MiB"),
    "ragged.csv": (content(lambda: wide(0.5) + b"\nx" * 2**20), "line 22 has fewer cells"),
    "wide.csv": (content(lambda: wide(0.5)), "4,900 experts"),
    "wide with commas.csv": (content(lambda: wide('"0,5"')), "4,900 experts"),
    "wide text.csv": (content(lambda: wide("x")), "no column of answers"),
    "sparse.jsonl": (content(lambda: "".join(f'{{"k{n % 4900}":1}}\n' for n in range(200_000)).encode()), GROWTH),
    "keys.jsonl": (content(lambda: "".join(f'{{"k{n}":1}}\n' for n in range(100_000)).encode()), "100,000 columns"),
    "cells.xlsx": (workbook(lambda: b"<row><c><v>1</v></c></row>" * 2**20), GROWTH),
    "far.xlsx": (
        workbook(lambda: b"".join(b'<row r="%d"><c r="XFD%d"><v>1</v></c></row>' % (n, n) for n in range(1, 20_000))),
        GROWTH,
    ),
    "deep.xlsx": (workbook(lambda: b'<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>'), "rows"),
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mapped memory against the cap")
def test_each_bomb_is_refused_by_the_limit_that_it_breaks(tmp_path):
    for name, (write, _) in BOMBS.items():
        write(tmp_path / name)
    command = [sys.executable, "-c", CAPPED, *(tmp_path / name for name in BOMBS)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    replies = dict(zip(BOMBS, map(json.loads, done.stdout.splitlines()), strict=False))
    assert (done.returncode, list(replies)) == (0, list(BOMBS)), done.stderr
    assert {name: err for name, (code, _, err) in replies.items() if code != 2 or BOMBS[name][1] not in err} == {}
    assert max(gibibytes for _, gibibytes, _ in replies.values()) < 1


def test_a_killed_replay_leaves_no_copy_of_the_log(tmp_path):
    """The expert kills the process while the file is open."""
    (temporary := tmp_path / "tmp").mkdir()
    (tmp_path / "model.py").write_text("import os\ndef score(events):\n    os.kill(os.getpid(), 9)")
    (tmp_path / "t.toml").write_text(
        'name = "t"\ntask = "regression"\nlabels.ttl = "1d"\nexperts.a.python = "model.py:score"'
    )
    save(tmp_path / "log.csv", simulate(5))
    command = [Path(sys.executable).with_name("reweigh"), "replay", "log.csv", "--config", "t.toml", "--delay", "1h"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary)})
    assert (done.returncode, list(temporary.iterdir())) == (-signal.SIGKILL, [])
