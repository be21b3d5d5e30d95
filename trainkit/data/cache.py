"""A bounded store on disk for a frozen body's features. No run depends on it."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainkit.console import note


class FeatureCache:
    def __init__(self, gigabytes: float) -> None:
        import diskcache
        import platformdirs

        class BytesOnly(diskcache.Disk):
            def fetch(self, mode: int, *stored: Any) -> Any:  # Never unpickle what lies there.
                return super().fetch(mode, *stored) if mode == diskcache.core.MODE_RAW else None

        self.folder = platformdirs.user_cache_path("cifar10-train") / "features"
        self._store: Any = None
        self._failures = (OSError, sqlite3.Error, diskcache.Timeout)
        with self._attempt():
            if gigabytes:
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                self._store = diskcache.Cache(
                    self.folder,
                    disk=BytesOnly,
                    size_limit=int(gigabytes * 1e9),
                    eviction_policy="least-recently-used",
                    disk_min_file_size=2**30,  # In the database, where a kill cannot cut it short.
                    sqlite_mmap_size=0,
                )
                self._store.cull()

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except self._failures as error:
            note(f"Features are not kept in {self.folder}: {error}. Training is not affected.")
            self._store = None

    def get(self, keys: Sequence[str]) -> dict[str, np.ndarray]:
        with self._attempt():
            if self._store is not None:
                with self._store.transact():
                    found = {key: self._store.get(key) for key in keys}
                return {key: np.frombuffer(row, np.float32) for key, row in found.items() if row}
        return {}

    def put(self, rows: Mapping[str, np.ndarray]) -> None:
        with self._attempt():
            if self._store is not None:
                with self._store.transact():
                    for key, row in rows.items():
                        self._store.set(key, row.tobytes())

    def close(self) -> None:
        if self._store is not None:
            self._store.close()
