"""The files of one stored checkpoint."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from sweeps.contexts import SURVEY
from sweeps.core import InputError
from sweeps.data.tables.notices import Hints
from sweeps.primitives.hashing import digest_file
from sweeps.results.reading import Results
from sweeps.store import CandidateRecord, DamagedError, Step
from sweeps.store.folder import LinkError
from sweeps.store.layout import FINDINGS
from sweeps.store.ledger import mark_damaged


@dataclass(frozen=True)
class StoredCheckpoint:
    results: Results
    candidate: CandidateRecord
    seed: int
    step: Step | None

    def checksums(self) -> dict[str, str]:
        """The SHA-256 of each file as it was written, by its name within the checkpoint."""
        manifest = self.results.manifests.get(self._key)
        if manifest is None:
            attempt = self.results.done[self._key]
            raise self._deleted() if self._is_deleted else attempt.damaged(attempt.manifest_name)
        files = manifest.files.items()
        return {name.removeprefix(self._folder): value for name, value in files if name.startswith(self._folder)}

    def verified_checksums(self) -> dict[str, str]:
        """`checksums`, after reading the files, unless they were deleted."""
        attempt = self.results.done[self._key]
        folder = self.results.run.folder
        if self._is_deleted:
            return self.checksums()
        for name in self.checksums():
            with self._marking_damage(name):
                attempt.verify(folder, self.results.manifests[self._key], self._folder + name)
        return self.checksums()

    def copy_to(self, destination: Path) -> None:
        """Copy the files that its manifest lists, and no others."""
        attempt = self.results.done[self._key]
        folder = self.results.run.folder
        if self._is_deleted:
            raise self._deleted()
        for name, checksum in self.checksums().items():
            with self._marking_damage(name):
                folder.download(f"{attempt.path}/{self._folder}{name}", destination / name)
                if digest_file(destination / name) != checksum:
                    raise DamagedError

    @property
    def path(self) -> str | None:
        """Where its files are. None if it is not done, or was deleted."""
        if self._key not in self.results.done or self._is_deleted:
            return None
        return f"{self.results.run.folder.absolute.rstrip('/')}/{self.results.done[self._key].path}/{self._folder[:-1]}"

    @contextmanager
    def _marking_damage(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, LinkError, DamagedError):
            attempt = self.results.done[self._key]
            damage = str(attempt.damaged(self._folder + name))
            mark_damaged(self.results.run.folder, attempt, damage)
            raise DamagedError(f"{damage} Run the sweep again, which computes it anew.") from None

    @property
    def _is_deleted(self) -> bool:
        attempt = self.results.done[self._key]
        files = self.results.ledger.files_of(attempt)
        return attempt.is_training and not any(name.startswith(self._folder) for name in files)

    @property
    def _key(self) -> str:
        return self.candidate.key_at(self.seed, self.step)

    @property
    def _folder(self) -> str:
        return self.candidate.folder_at(self.step) + "/"

    def _deleted(self) -> InputError:
        name = self.candidate.name
        return InputError(
            f"the checkpoint of {name}, seed {self.seed}, was deleted. To train it again, add "
            f"{Hints().override('retrain', [name])} to the sweep's command."
        )


def checkpoint_paths(results: Results) -> Iterator[tuple[str, int, Step | None, str]]:
    """The candidate, seed, step and path of each checkpoint that the folder holds."""
    for candidate in results.record.candidates:
        if candidate.given:
            seeds_and_steps = [(given.seed, given.step) for given in candidate.given if given.key]
        else:
            steps: Sequence[Step | None] = candidate.steps or [None]
            seeds_and_steps = list(product(range(len(candidate.checkpoints)), steps))
        for seed, step in seeds_and_steps:
            if path := StoredCheckpoint(results, candidate, seed, step).path:
                yield candidate.name, seed, step, path


@dataclass(frozen=True)
class CheckpointMean:
    """One checkpoint's mean of a metric."""

    candidate: str
    seed: int | None
    step: Step | None
    suite: str
    metric: str
    judge: str | None
    context: str | None
    value: float | None
    """None if every score is missing."""
    missing: int


def checkpoint_means(results: Results) -> list[CheckpointMean]:
    """As in the table, judge passes are averaged within a reply, and replies within an item."""
    if results.scores.empty:
        return []
    owners = ["candidate", "seed", "step", "suite", "metric", "judge", "context"]
    scores = results.scores[results.scores["context"] != SURVEY]
    values = scores.set_index([*owners, "cluster", "item", "generation"])["value"]
    missing = values.isna().groupby(owners, dropna=False).sum()
    for within in (["cluster", "item", "generation"], ["cluster", "item"], []):
        values = values.groupby([*owners, *within], dropna=False).mean()
    means = []
    for owner, value, count in zip(values.index, values, missing, strict=True):
        of: dict[str, Any] = {name: None if pd.isna(cell) else cell for name, cell in zip(owners, owner, strict=True)}
        for name in ("seed", "step"):
            if of[name] not in (None, "last"):
                of[name] = int(of[name])
        means.append(CheckpointMean(**of, value=None if pd.isna(value) else float(value), missing=int(count)))
    return means


def findings_of(results: Results, candidate: str, seed: int, step: object) -> dict[str, dict[str, Any]]:
    """What each measure found about one checkpoint, by the measure's name."""
    found = {}
    for slot in results.record.slots:
        is_wanted = slot.suite and (slot.candidate, slot.step) == (candidate, step)
        manifest = results.manifests.get(slot.key) if is_wanted else None
        if manifest and FINDINGS in manifest.files and slot.seed in (seed, None):
            by_checkpoint = json.loads(results.done[slot.key].read(results.run.folder, manifest, FINDINGS))
            if findings := by_checkpoint.get(str(seed if slot.seed is None else 0)):
                found[str(slot.suite)] = findings
    return found
