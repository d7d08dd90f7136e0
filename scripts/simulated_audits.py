"""What `experiment=sae_audit` does, on simulated activations and without Ray."""

import json
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from evaluators.sae.usage import matched_cosines
from evaluators.studies.sae_audit import Calibration, gather
from scripts.simulated_features import simulate
from sweeps.config import load_sweep
from sweeps.core import Dictionary, Trainer, TrainingRun, derive_seed, digest
from sweeps.models.model import NO_MODEL
from sweeps.models.sae.activations import Features, write_activations

SEEDS = 3


@dataclass(frozen=True)
class Audited:
    """One simulated model. Each list is by candidate, then by seed."""

    evidence: list[list[dict[str, float]]]
    recovery: list[list[float]]


def audit_trainers() -> dict[str, Trainer]:
    candidates = load_sweep(["experiment=sae_audit", "data.path=."]).candidates
    return {candidate.name: candidate.setup.trainer for candidate in candidates}


def chosen(model: Audited, calibration: Calibration) -> int:
    """The candidate with the best mean estimate."""
    totals = []
    for seeds in model.evidence:
        totals.append(sum(calibration.estimate(evidence)[0] for evidence in seeds))
    return int(np.argmax(totals))


def audit_models(work: Path, purpose: str, indices: range) -> list[Audited]:
    """Dictionaries are kept under `work`, and are not trained again."""
    with ProcessPoolExecutor(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return list(pool.map(partial(_audit, work, audit_trainers(), purpose), indices))


def _audit(work: Path, trainers: Mapping[str, Trainer], purpose: str, index: int) -> Audited:
    settings = digest([{name: trainer.to_config(keyed_only=True) for name, trainer in trainers.items()}, SEEDS])
    folder = work / settings[:12] / f"{purpose}-{index}"
    if not (folder / "about.json").exists():
        _train(folder, trainers, purpose, index)
    features = Features.read(folder).rows
    evidence = []
    recovery = []
    for name in trainers:
        saes = [Dictionary.read(folder / name / str(seed)) for seed in range(SEEDS)]
        evidence.append(gather(saes, folder))
        recovery.append([float(matched_cosines(features, sae.leading_atoms).mean()) for sae in saes])
    return Audited(evidence, recovery)


def _train(folder: Path, trainers: Mapping[str, Trainer], purpose: str, index: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = simulate(purpose, index)
    write_activations(folder, [model.activations], len(model.activations))
    Features(model.features).write(folder)
    stacks = defaultdict(list)
    for name, trainer in trainers.items():
        for seed in range(SEEDS):
            checkpoint = folder / name / str(seed)
            checkpoint.mkdir(parents=True, exist_ok=True)
            run = TrainingRun(NO_MODEL, folder, derive_seed(purpose, index, name, seed), checkpoint, lambda _: None)
            stacks[type(trainer), trainer.shape].append((trainer, run))
    for (kind, _), members in stacks.items():
        kind.train_stack(members)
    (folder / "about.json").write_text(json.dumps(model.about))
