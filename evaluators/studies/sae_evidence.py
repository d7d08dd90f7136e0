"""Label-free statistics of an SAE, which the audit uses as evidence. None depends on the activations' scale.

Counts of atoms are divided by the width. Means over atoms are weighted by energy (the mean squared code), unless
their name says otherwise.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from evaluators.sae.usage import Usage, matched_cosines
from sweeps.core import Dictionary, Matrix, noise_floor

MAX_WIDTH = 32
"""The widest activations for which cumulants are computed. The fourth grows with the fourth power of the width."""
_SAME = 0.95
_NEIGHBOUR = 0.45
_UNRELATED = 0.3
"""Cosine thresholds: above which two atoms are the same, or neighbours, and below which they are unrelated."""
_LIVE_SHARE = 0.02
_STRONG_SHARE = 0.4
"""The energy at which an atom counts as live, and as strong, as a fraction of a typical atom's."""
_PUREST_ROWS = 10
_CO_FIRING_ROWS = 6000
_TINY = 1e-12

Floats = NDArray[np.float64]
Evidence = Mapping[str, Any]


class Cumulants:
    """The third and fourth cumulant tensors of centred activations, and how much of them a set of atoms explains.

    If independent features f make the rows, the cumulant tensor of order n is a sum of the powers f⊗ⁿ, however dense
    they are and whatever Gaussian noise is added. So what the atoms' powers cannot fit points at missing features.
    """

    def __init__(self, centred: Floats) -> None:
        # Estimated on two halves of the rows, whose difference shows the sampling noise.
        self._halves = [_third_and_fourth(centred[start::2]) for start in (0, 1)]

    def evidence(self, atoms: Floats) -> tuple[dict[str, float], Floats]:
        """Fit the cumulants with the atoms' powers by non-negative least squares.

        Returns the statistics of the fit, and each atom's share in the fourth cumulant, on the scale of a variance.
        """
        statistics: dict[str, float] = {}
        squares = _outer_squares(atoms)
        for order, left, first, second in zip((3, 4), (atoms, squares), *self._halves, strict=True):
            tensor = (first + second) / 2
            total = np.sum(tensor**2)
            noise = np.sum((first - second) ** 2) / 4 + 1e-30
            overlaps = np.sum(left @ tensor * squares, axis=1)
            factor = np.linalg.cholesky((atoms @ atoms.T) ** order + 1e-6 * np.eye(len(atoms)))
            weights = nnls(factor.T, np.linalg.solve(factor, overlaps), maxiter=100 * len(atoms))[0]
            unfitted = total - weights @ overlaps
            statistics |= {
                f"cumulant_{order}_over_noise": total / noise,
                f"cumulant_{order}_unfitted_share": (unfitted - noise) / max(total - noise, noise / 4),
                f"cumulant_{order}_unfitted_over_noise": unfitted / noise,
                f"cumulant_{order}_atoms": weights.sum() ** 2 / (weights @ weights + 1e-30) / atoms.shape[1],
            }
        shares = np.sqrt(weights + 1e-12) / np.sqrt(weights + 1e-12).sum()
        return statistics | {"cumulant_effective_atoms": 1 / (shares @ shares) / atoms.shape[1]}, shares


def _third_and_fourth(rows: Floats) -> tuple[Floats, Floats]:
    """The third and fourth cumulants as matrices, in which a pair of axes is one axis of `_outer_squares`."""
    rows = rows - rows.mean(0)
    covariance = rows.T @ rows / len(rows)
    squares = _outer_squares(rows.astype(np.float32))
    squares -= squares.mean(0)
    i, j, weights = _upper_triangle(rows.shape[1])
    gaussian = covariance[i][:, i] * covariance[j][:, j] + covariance[i][:, j] * covariance[j][:, i]
    third = rows.T @ squares / len(rows)
    fourth = squares.T @ squares / len(rows) - gaussian * np.outer(weights, weights)
    return third, fourth


def _outer_squares(rows: NDArray[np.floating]) -> NDArray[np.floating]:
    """Each row's outer product with itself, without its mirrored half but with the same inner products."""
    i, j, weights = _upper_triangle(rows.shape[1])
    return np.asarray(rows[:, i] * rows[:, j] * weights.astype(rows.dtype))


def _upper_triangle(width: int) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
    i, j = np.triu_indices(width)
    return i, j, np.where(i == j, 1, np.sqrt(2))


@dataclass(frozen=True)
class _LiveAtoms:
    """The atoms with more than negligible energy: their indices, directions and fractions of the energy."""

    indices: np.ndarray
    atoms: Matrix
    weights: Floats

    @classmethod
    def of(cls, atoms: Matrix, usage: Usage) -> "_LiveAtoms":
        energy = usage.energy[: len(atoms)] + _TINY
        indices = np.flatnonzero(energy >= _LIVE_SHARE * np.average(energy, weights=energy))
        return cls(indices, atoms[indices], energy[indices] / energy[indices].sum())

    @property
    def strong(self) -> np.ndarray:
        return np.asarray(self.weights >= _STRONG_SHARE * (self.weights @ self.weights))


def evidence_of(dictionaries: Sequence[Dictionary], rows: Matrix) -> list[dict[str, float]]:
    """The statistics of each SAE on these rows. The SAEs are the seeds of one candidate."""
    centred = rows - rows.mean(0, np.float64)
    centred /= np.sqrt(centred.var(0).sum())
    data_stats = _data_stats(centred)
    cumulants = Cumulants(centred) if rows.shape[1] <= MAX_WIDTH else None
    evidence = []
    for dictionary in dictionaries:
        usage = Usage.of(dictionary, rows)
        atoms = dictionary.leading_atoms
        live = _LiveAtoms.of(atoms, usage)
        statistics = {
            **data_stats,
            **_usage_stats(usage, live),
            **_geometry_stats(live),
            **_projection_stats(live, centred, rows.astype(np.float64) - dictionary.weights["b_dec"]),
            **_firing_stats(live, dictionary, rows[:_CO_FIRING_ROWS]),
        }
        cumulant_stats, cumulant_shares = cumulants.evidence(atoms.astype(np.float64)) if cumulants else ({}, None)
        matches = [matched_cosines(atoms, other.leading_atoms) for other in dictionaries if other is not dictionary]
        if matches:
            statistics |= _stability_stats(live, np.mean(matches, axis=0), cumulant_shares)
        statistics |= cumulant_stats
        evidence.append({name: float(value) for name, value in statistics.items()})
    return evidence


def _data_stats(centred: Floats) -> Evidence:
    spectrum = np.linalg.eigvalsh(centred.T @ centred / len(centred))
    squares = np.square(centred).sum(1)
    return {
        "width": centred.shape[1],
        "rows": len(centred),
        "noise_floor": noise_floor(centred),
        "spectrum_evenness": 1 / np.sum(spectrum**2) / len(spectrum),
        "norm_variation": squares.var() * centred.shape[1] / 2,  # 1 for even Gaussian noise
    }


def _usage_stats(usage: Usage, live: _LiveAtoms) -> Evidence:
    width = live.atoms.shape[1]
    return {
        "explained_variance": 1 - usage.errors.mean(),
        "l0": usage.l0.mean(),
        "dead_share": np.mean(usage.energy == 0),
        "live_atoms": len(live.atoms) / width,
        "strong_atoms": live.strong.sum() / width,
        "effective_atoms": 1 / (live.weights @ live.weights) / width,
        "usage_spread": np.log(live.weights).std(),
    }


def _geometry_stats(live: _LiveAtoms) -> Evidence:
    """Statistics of the cosines between atoms. An atom with many near neighbours probably mixes several features."""
    cosines = live.atoms @ live.atoms.T - np.eye(len(live.atoms))
    others = np.where(cosines > _SAME, 0, cosines)
    nearest = others.max(1)
    neighbours = (others > _NEIGHBOUR).sum(1)
    return {
        "antipodal_share": live.weights @ (cosines.min(1) < -_SAME),
        "duplicate_atoms": _is_duplicate(live.atoms).sum() / live.atoms.shape[1],
        "crowding": live.weights @ nearest,
        "unweighted_crowding": nearest.mean(),
        "neighbours": live.weights @ neighbours,
        "unweighted_neighbours": neighbours.mean(),
    }


def _projection_stats(live: _LiveAtoms, centred: Floats, offsets: Floats) -> Evidence:
    """Statistics of the rows' projections on the atoms. Where a true feature fires alone, the row lies along it."""
    squares = np.square(centred @ live.atoms.T)
    kurtosis = np.square(squares).mean(0) / (squares.mean(0) + _TINY) ** 2
    norms = np.linalg.norm(offsets, axis=1)
    strong = norms >= np.median(norms)
    cosines = (offsets[strong] / np.maximum(norms[strong, None], np.finfo(float).tiny)) @ live.atoms.T
    purity = np.partition(cosines, -_PUREST_ROWS, axis=0)[-_PUREST_ROWS:].mean(0)
    return {
        "atom_kurtosis": np.exp(live.weights @ np.log(kurtosis + _TINY)),
        "least_atom_kurtosis": np.quantile(kurtosis, 0.1),
        "purity": 1 - np.exp(live.weights @ np.log(np.maximum(1 - purity, 1e-6))),
        "least_purity": np.quantile(purity, 0.1),
        "row_alignment": cosines.max(1).mean(),
        "pure_row_share": np.mean(cosines.max(1) >= 0.99),
    }


def _firing_stats(live: _LiveAtoms, dictionary: Dictionary, rows: Matrix) -> Evidence:
    """Statistics of how often, how strongly and with which others each latent fires."""
    import torch

    codes = dictionary.encode(torch.tensor(rows)).numpy()[:, live.indices].astype(np.float64)
    z_scores = (codes - codes.mean(0)) / np.maximum(codes.std(0), np.finfo(float).tiny)
    unrelated = np.abs(live.atoms @ live.atoms.T) < _UNRELATED
    co_firing = np.where(unrelated, z_scores.T @ z_scores / len(rows), 0).max(1)
    # Features that share a direction add up, which shapes its strengths.
    projections = np.sort(rows @ live.atoms.T - rows.mean(0) @ live.atoms.T, axis=0)
    top, high, middle = (projections[int(share * (len(rows) - 1))] for share in (0.998, 0.98, 0.9))
    top = np.maximum(top, np.finfo(np.float32).tiny)
    return {
        "strength_tail": live.weights @ (high / top).clip(-1, 1),
        "strength_body": live.weights @ (middle / top).clip(-1, 1),
        "strength_spread": np.log(top[live.strong]).std(),
        "firing_rate": np.exp(live.weights @ np.log((codes > 0).mean(0) + 1e-5)),
        "co_firing": live.weights @ co_firing,
        "unweighted_co_firing": co_firing.mean(),
    }


def _stability_stats(live: _LiveAtoms, all_stability: Floats, cumulant_shares: Floats | None) -> Evidence:
    """Statistics of how well atoms recur in other seeds. `all_stability` is each atom's mean matched cosine."""
    stability = all_stability[live.indices]
    stable = stability >= _SAME
    statistics = {
        "stability": live.weights @ stability,
        "unweighted_stability": stability.mean(),
        "weak_atoms_stability": 1 if live.strong.all() else stability[~live.strong].mean(),
        "all_atoms_stability": all_stability.mean(),
        "stable_share": live.weights @ stable,
        "stable_atoms": np.sum(stable & ~_is_duplicate(live.atoms)) / live.atoms.shape[1],
    }
    if cumulant_shares is not None:
        statistics["cumulant_atoms_stability"] = cumulant_shares @ all_stability
    return statistics


def _is_duplicate(atoms: Matrix) -> np.ndarray:
    return np.asarray((np.tril(atoms @ atoms.T, -1) > _SAME).any(1))
