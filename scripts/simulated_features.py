"""Activations with known features, of many kinds, to calibrate the SAE audit and to test it."""

from dataclasses import dataclass

import numpy as np

from sweeps.core import derive_seed
from sweeps.models.sae.activations import Matrix
from trainers.studies.toy_activations import Firing, learn_directions, represented

_CALIBRATION_WIDTHS = (8, 8, 10, 12, 12, 12, 16, 16, 20, 24)
WIDTHS = {"calibration": _CALIBRATION_WIDTHS, "merging": _CALIBRATION_WIDTHS, "test": (9, 11, 13, 14, 15, 18, 22)}


@dataclass(frozen=True)
class Simulated:
    activations: Matrix
    features: Matrix
    about: dict[str, float | str]


def simulate(purpose: str, index: int) -> Simulated:
    """Each purpose has its own widths and its own random streams.

    `merging` is one rare kind: a network trained on dense groups, which may put several features on one direction.
    """
    random = np.random.default_rng(derive_seed("simulated features", purpose, index))

    def log_uniform(low: float, high: float) -> float:
        return float(np.exp(random.uniform(np.log(low), np.log(high))))

    width = int(random.choice(WIDTHS[purpose]))
    rows = int(random.choice([5_000, 10_000, 20_000, 20_000, 40_000]))
    count = round(width * random.choice([2, log_uniform(1, 3.2), log_uniform(1.5, 4.5)]))
    frequency = log_uniform(0.015, 0.12) if random.random() < 0.45 else random.uniform(0.1, 0.45)
    size = int(random.integers(2, 7))
    together = random.uniform(0.5, 1) ** 0.5 if random.random() < 0.4 else 0
    merging = purpose == "merging"
    if merging:
        frequency = random.uniform(0.1, 0.45)
        size = int(random.integers(2, 5))
        together = random.uniform(0.7, 0.98)
    groups = int(count // size * random.choice([0.5, 1, 1])) if together else 0
    firing = Firing(count, frequency, groups, size, together)
    geometry = "merged" if merging else str(random.choice(["trained", "trained", "antipodal", "random"]))
    directions = _directions(geometry, firing, width, random)

    strengths = firing.draw(random, rows)
    shape = str(random.choice(["uniform", "uniform", "exponential", "narrow", "shared"]))
    if shape == "exponential":
        strengths = -np.log1p(-strengths)
    elif shape == "narrow":
        strengths += (strengths > 0) * random.uniform(0.2, 1)
    elif shape == "shared" and together < 0.95:  # always together and equally strong, a group would be one feature
        grouped = strengths[:, : groups * size]
        grouped[:] = (grouped > 0) * random.random((rows, groups)).repeat(size, 1)
    if random.random() < 0.25:  # some features are rarer than others
        strengths *= random.random(strengths.shape) < random.uniform(0.15, 1, count)

    signal = strengths @ directions
    most_noise = 0.6 if merging else 2.5
    noise = log_uniform(0.1, most_noise) if random.random() < 0.55 else 0.0
    activations = signal + noise * signal.std(0).mean() * random.standard_normal(signal.shape)
    activations = log_uniform(1e-3, 1e3) * (activations + random.choice([0, 3]) * random.standard_normal(width))
    about = {"width": width, "rows": rows, "features": count, "frequency": frequency, "noise": noise}
    about |= {"together": together, "group_size": size, "geometry": geometry, "strengths": shape}
    return Simulated(activations.astype(np.float32), represented(directions), about)


def _directions(geometry: str, firing: Firing, width: int, random: np.random.Generator) -> Matrix:
    if geometry == "merged":
        return learn_directions(firing, width, random.uniform(0.97, 1), random, lambda _: None)
    if geometry == "trained":
        # A network that is trained on dense features drops most of them, which makes the task easy again.
        sparse = Firing(firing.features, min(firing.frequency, 0.07))
        return learn_directions(random.choice([firing, sparse]), width, random.uniform(0.97, 1), random, lambda _: None)
    directions = random.standard_normal((firing.features, width))
    if geometry == "antipodal":
        pairs = min(firing.features // 2, width)
        axes = np.linalg.qr(random.standard_normal((width, width)))[0][:pairs]
        directions[: 2 * pairs] = np.concatenate([axes, -axes])
    lengths = random.uniform(random.choice([0.6, 1]), 1, (firing.features, 1))
    return random.permutation(lengths * directions / np.linalg.norm(directions, axis=1, keepdims=True))
