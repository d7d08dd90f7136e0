"""Byte strings in one file, read by number. Memory holds eight bytes for each."""

import os
import weakref
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

_RECORDS, _OFFSETS = "records.bin", "offsets.npy"


class RecordFile:
    def __init__(self, folder: Path) -> None:
        self._offsets = np.load(folder / _OFFSETS)
        # Read and not mapped, since every mapped page that is touched counts towards a process's memory.
        self._descriptor = os.open(folder / _RECORDS, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    @staticmethod
    def write(folder: Path, records: Iterable[bytes]) -> None:
        offsets = array("q", [0])
        with (folder / _RECORDS).open("wb") as file:
            for record in records:
                offsets.append(offsets[-1] + file.write(record))
        np.save(folder / _OFFSETS, np.asarray(offsets))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, number: int) -> bytes:
        start, end = int(self._offsets[number]), int(self._offsets[number + 1])
        return os.pread(self._descriptor, end - start, start)
