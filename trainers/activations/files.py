"""Precomputed activations, read from a `.npy` or safetensors file."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from sweeps.core import UNKEYED, Activations, Choices, Features, InputError, Matrix, Source, write_activations
from trainers.activations.matrices import MatrixFile


class ActivationFiles(Source):
    path: Annotated[str, Field(min_length=1), UNKEYED]
    """The file of activations (rows × width), or a folder with `activations.npy` and optionally `features.npy`."""
    tensor: Annotated[str | None, UNKEYED] = None
    """The name of the tensor, in a safetensors file with several. Default: `activations`."""
    features_path: Annotated[str | None, UNKEYED] = None
    """A file of the ground-truth feature directions, one per row. Only measures see them."""

    def resolve(self, choices: Choices) -> Self:
        paths = {"path": self.path, "features_path": self.features_path}
        absolute = {name: str(Path(path).expanduser().absolute()) for name, path in paths.items() if path}
        return self.model_copy(update=absolute)

    def load(self) -> Activations:
        file = self._open_activations()
        rows, width = file.shape
        needed = max(Activations.MIN_ROWS, width)
        if rows < needed:
            hint = "Is it transposed? Each row is one sample." if width > rows else "Each row is one sample."
            raise InputError(f"{file.path} has {rows:,} rows of width {width:,}, and needs at least {needed:,}. {hint}")
        sha = hashlib.sha256()
        low, high = np.full(width, np.inf), np.full(width, -np.inf)
        for chunk in _hashed_chunks(file, sha.update):
            low, high = np.minimum(low, chunk.min(0)), np.maximum(high, chunk.max(0))
        if (low == high).all():
            raise InputError(f"the activations in {file.path} are constant: all rows are equal, in float32.")
        return _FileActivations(sha.hexdigest(), width, self._features_file() is not None, False, file)

    def truth(self) -> Features | None:
        path = self._features_file()
        if path is None:
            return None
        file, width = MatrixFile.open(path, "features"), self._open_activations().shape[1]
        if file.shape[1] != width:
            hint = " Is it transposed?" if file.shape[0] == width else ""
            raise InputError(f"the features in {path} have width {file.shape[1]}, and the activations {width}.{hint}")
        rows = np.concatenate(list(file.chunks())).astype(np.float64)
        norms = np.linalg.norm(rows, axis=1, keepdims=True)
        if not norms.all():
            raise InputError(f"{path}: the feature at index {norms.argmin()} is all zeros, so it has no direction.")
        return Features((rows / norms).astype(np.float32))

    def _open_activations(self) -> MatrixFile:
        path = _find_matrix_file(Path(self.path), "activations") if Path(self.path).is_dir() else Path(self.path)
        if path is None:
            raise InputError(f"the folder {self.path} has no activations.npy.")
        return MatrixFile.open(path, self.tensor or "activations", require_name=self.tensor is not None)

    def _features_file(self) -> Path | None:
        return Path(self.features_path) if self.features_path else _find_matrix_file(Path(self.path), "features")


@dataclass(frozen=True)
class _FileActivations(Activations):
    file: MatrixFile

    def write(self, folder: Path) -> None:
        sha = hashlib.sha256()
        write_activations(folder, _hashed_chunks(self.file, sha.update), self.file.shape[0])
        if sha.hexdigest() != self.digest:
            raise InputError(f"{self.file.path} changed after the run began. Run again.")


def _hashed_chunks(file: MatrixFile, update_hash: Callable[[bytes], None]) -> Iterator[Matrix]:
    """Yield the file's chunks, and pass its shape and values to `update_hash` on the way."""
    update_hash(str(file.shape).encode())
    for chunk in file.chunks():
        update_hash(chunk.tobytes())
        yield chunk


def _find_matrix_file(folder: Path, stem: str) -> Path | None:
    return next(filter(Path.exists, (folder / f"{stem}.{suffix}" for suffix in ("npy", "safetensors"))), None)
