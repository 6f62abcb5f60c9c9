"""The state folder: only what reweigh made is deleted, and damage is noticed and never read as data."""

import os
import random
import time

import pytest

from reweigh.experts.errors import UsageError
from reweigh.streams.store import MARKER, ChangelogPosition, DamagedStore, StateFolder

ROWS = {b"c%05d" % number: random.Random(number).randbytes(50) for number in range(2000)}
WRITTEN = ChangelogPosition(b"log", 7)


def filled(path, partition=0):
    store = StateFolder(path, 1).open(partition)
    store.write(dict(ROWS), WRITTEN)
    store.close()
    return path / f"ledger-{partition}"


def test_a_users_own_folders_and_files_are_never_deleted(tmp_path):
    for name in ("ledger-2024", "ledger-1"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "accounts.csv").write_text("mine")
    unused, shared = filled(tmp_path, 2), filled(tmp_path, 3)
    (shared / "notes.txt").write_text("mine too")
    folder = StateFolder(tmp_path, 4)
    folder.remove_unused({0}, time.time() + 60)
    with pytest.raises(UsageError, match=r"ledger-1 was not made by reweigh.*--state-dir"):
        folder.open(1)
    assert not unused.exists()
    left = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*"))
    assert left == ["ledger-1/accounts.csv", "ledger-2024/accounts.csv", f"ledger-3/{MARKER}", "ledger-3/notes.txt"]


def test_a_store_from_before_markers_is_known_by_its_position(tmp_path):
    (filled(tmp_path) / MARKER).unlink()
    store = StateFolder(tmp_path, 1).open(0)
    assert (store.position, dict(store.scan(b"c", b"d"))) == (WRITTEN, ROWS)


@pytest.mark.parametrize("read", ["get", "scan"])
@pytest.mark.parametrize("share", [0.0, 0.4, 0.97, 0.999])
@pytest.mark.parametrize("pattern", ["*.sst", "MANIFEST-*", "CURRENT", "OPTIONS-*", "*.json"])
def test_damage_to_any_file_leaves_the_rows_whole_or_the_store_empty(tmp_path, pattern, share, read):
    with max(filled(tmp_path).glob(pattern)).open("r+b") as file:
        file.seek(int(share * max(0, os.fstat(file.fileno()).st_size - 8)))
        file.write(b"\xff" * 8)

    def contents():
        store = StateFolder(tmp_path, 1).open(0)
        try:
            rows = zip(ROWS, store.get(list(ROWS)), strict=True) if read == "get" else store.scan(b"c", b"d")
            return store.position, {key: value for key, value in rows if value}
        finally:
            store.close()

    try:
        assert contents() in [(WRITTEN, ROWS), (ChangelogPosition(), {})]
    except DamagedStore:
        assert contents() == (ChangelogPosition(), {})
