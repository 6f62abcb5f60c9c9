"""A ledger partition's state on disk. RocksDB is only an index: the `pending` changelog is the truth."""

import fcntl
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from msgspec import Struct
from rocksdict import BlockBasedOptions, Cache, DBCompressionType, Options, Rdict, ReadOptions, WriteBatch, WriteOptions

from reweigh.experts.errors import StateError, UsageError
from reweigh.experts.formats import Format
from reweigh.streams.core.ledger.keyed_state import Changes

MEMTABLE_BYTES = 96 << 20
"""Shared out among the partitions."""
CACHE_BYTES = 64 << 20


class Position(Struct, array_like=True):
    """Which changelog this store indexes, and how far."""

    identity: bytes = b""
    offset: int = 0


POSITION = Format[Position]("the state folder", b"rwF", Position)
POSITION_KEY = b"position"


class StateFolder:
    """A worker's folder, with one store for each partition that it has owned."""

    def __init__(self, path: Path, partitions: int) -> None:
        self._path = path
        self._memtable_bytes = max(2 << 20, min(32 << 20, MEMTABLE_BYTES // partitions))
        self._cache = Cache(CACHE_BYTES)

    def open(self, partition: int) -> "RocksStore":
        return RocksStore(self._path / f"ledger-{partition}", self._options())

    def remove_unused(self, owned: set[int], before: float) -> None:
        """Give back the disk of partitions that went to other workers long ago."""
        for path in self._path.glob("ledger-[0-9]*"):
            number = path.name.removeprefix("ledger-")
            if number.isdigit() and int(number) not in owned and path.stat().st_mtime < before:
                shutil.rmtree(path, ignore_errors=True)

    def _options(self) -> Options:
        table = BlockBasedOptions()
        table.set_bloom_filter(10, False)  # most lookups are for new ids
        table.set_block_cache(self._cache)
        options = Options(raw_mode=True)
        options.create_if_missing(True)
        options.set_block_based_table_factory(table)
        options.set_write_buffer_size(self._memtable_bytes)
        options.set_memtable_prefix_bloom_ratio(0.05)
        options.set_memtable_whole_key_filtering(True)
        options.set_compression_type(DBCompressionType.none())
        options.set_bottommost_compression_type(DBCompressionType.lz4())
        options.set_max_open_files(256)
        options.set_keep_log_file_num(1)
        options.set_max_log_file_size(1 << 18)
        options.set_stats_dump_period_sec(0)
        options.set_manifest_preallocation_size(0)
        return options


def lock_folder(path: Path) -> IO[str]:
    """Claim a state folder for as long as the returned file is open."""
    try:
        path.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = (path / "reweigh.lock").open("a")
    except OSError as error:
        raise UsageError(
            f"cannot use {path} as the state folder: {error.strerror}; choose another --state-dir"
        ) from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise UsageError(f"another worker is using {path}; give each worker its own --state-dir") from None
    return lock


class RocksStore:
    """Keeps no write-ahead log. A crash takes it back to an earlier batch, position included, and it catches up."""

    def __init__(self, path: Path, options: Options) -> None:
        self._path, self._options = path, options
        self._unlogged = WriteOptions()
        self._unlogged.disable_wal = True  # type: ignore[method-assign, assignment]  # the stub calls it a method
        self.deletes = 0
        """Since the last compaction."""
        try:
            self._db: Any = Rdict(str(path), options)
        except Exception:  # rocksdict has no narrower kind; whatever is wrong, the changelog can rebuild it
            shutil.rmtree(path, ignore_errors=True)
            self._db = Rdict(str(path), options)
        stored = self._db.get(POSITION_KEY)
        try:
            self.position = POSITION.decode(stored) if stored else Position()
        except StateError:
            self.clear()

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        return self._db.get(keys)

    def scan(self, start: bytes, stop: bytes) -> Iterator[tuple[bytes, bytes]]:
        bounds = ReadOptions()
        bounds.set_iterate_upper_bound(stop)
        for key, value in self._db.items(from_key=start, read_opt=bounds):
            if key >= stop:
                return
            yield key, value

    def write(self, changes: Changes, position: Position) -> None:
        batch = WriteBatch(raw_mode=True)
        put, delete = batch.put, batch.delete
        for key in sorted(changes):  # in order, the memtable finds each place near the last
            if (value := changes[key]) is None:
                delete(key)
                self.deletes += 1
            else:
                put(key, value)
        put(POSITION_KEY, POSITION.encode(position))
        self._db.write(batch, self._unlogged)
        self.position = position

    def compact(self) -> None:
        """Give back the disk of deleted rows. It takes time in proportion to the store's size."""
        self.deletes = 0
        self._db.compact_range(None, None)

    def clear(self) -> None:
        self.close()
        shutil.rmtree(self._path)
        self._db = Rdict(str(self._path), self._options)
        self.position = Position()

    def close(self) -> None:
        self._db.close()
