"""What can be said of a dictionary without knowing the true features. None of it depends on the rows' units."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from evaluators.sae.cumulants import MOST_WIDTH, Cumulants
from evaluators.sae.matching import matched_cosines
from evaluators.sae.usage import Usage
from sweeps.core import Dictionary
from sweeps.core.activations import Matrix, noise_floor

_STABLE_AT, _SAME_AT, _ANTIPODAL_AT = 0.95, 0.95, -0.95
_LIVE_SHARE = 0.02
"""An atom that carries less than this share of what a typical atom does is dust."""
_PUREST_ROWS = 10
_TINY = 1e-12


def evidence_of(dictionaries: Sequence[Dictionary], rows: Matrix) -> list[dict[str, float]]:
    """For each of several seeds. Means over atoms are weighted by what each carries, unless they say otherwise."""
    centred = rows - rows.mean(0, np.float64)
    centred /= np.sqrt(centred.var(0).sum())
    of_rows, cumulants = _of_rows(centred), Cumulants(centred) if rows.shape[1] <= MOST_WIDTH else None
    return [
        of_rows
        | _of_dictionary(one, [other for other in dictionaries if other is not one], rows, centred)
        | (cumulants.evidence(one.leading_atoms.astype(np.float64)) if cumulants else {})
        for one in dictionaries
    ]


def _of_rows(centred: NDArray[np.float64]) -> dict[str, float]:
    spectrum, squares = np.linalg.eigvalsh(centred.T @ centred / len(centred)), np.square(centred).sum(1)
    return {
        "width": centred.shape[1],
        "rows": len(centred),
        "noise_floor": noise_floor(centred),
        "spectrum_evenness": float(1 / np.sum(spectrum**2) / len(spectrum)),
        "norm_variation": float(squares.var() * centred.shape[1] / 2),  # 1 for even Gaussian noise
    }


def _of_dictionary(
    dictionary: Dictionary, others: Sequence[Dictionary], rows: Matrix, centred: NDArray[np.float64]
) -> dict[str, float]:
    usage, width = Usage.of(dictionary, rows), rows.shape[1]
    energy = usage.energy[: len(dictionary.leading_atoms)] + _TINY
    live = energy >= _LIVE_SHARE * np.average(energy, weights=energy)
    atoms, weights = dictionary.leading_atoms[live], energy[live] / energy[live].sum()

    stability = np.mean([matched_cosines(atoms, other.leading_atoms) for other in others or [dictionary]], axis=0)
    among = atoms @ atoms.T - np.eye(len(atoms))
    distinct = ~(np.tril(among, -1) > _SAME_AT).any(1)
    nearest = np.where(among > _SAME_AT, 0, among).max(1)

    projections = centred @ atoms.T
    spread = np.square(projections).mean(0) + _TINY
    kurtosis = np.square(np.square(projections)).mean(0) / spread**2

    # A true feature sometimes fires alone, and those rows lie along its atom.
    offsets = rows.astype(np.float64) - dictionary.weights["b_dec"]
    norms = np.linalg.norm(offsets, axis=1)
    strong = norms >= np.median(norms)
    cosines = (offsets[strong] / np.maximum(norms[strong, None], np.finfo(float).tiny)) @ atoms.T
    purity = np.partition(cosines, -_PUREST_ROWS, axis=0)[-_PUREST_ROWS:].mean(0)

    found = {
        "explained_variance": 1 - usage.errors.mean(),
        "l0": usage.l0.mean(),
        "live_atoms": len(atoms) / width,
        "effective_atoms": 1 / np.sum(weights**2) / width,
        "stable_atoms": np.sum(distinct & (stability >= _STABLE_AT)) / width,
        "stability": weights @ stability,
        "unweighted_stability": stability.mean(),
        "stable_share": weights @ (stability >= _STABLE_AT),
        "antipodal_share": weights @ (among.min(1) < _ANTIPODAL_AT),
        "crowding": weights @ nearest,
        "unweighted_crowding": nearest.mean(),
        "atom_kurtosis": np.exp(weights @ np.log(kurtosis + _TINY)),
        "least_atom_kurtosis": np.quantile(kurtosis, 0.1),
        "purity": 1 - np.exp(weights @ np.log(np.maximum(1 - purity, 1e-6))),
        "least_purity": np.quantile(purity, 0.1),
        "row_alignment": cosines.max(1).mean(),
        "pure_row_share": np.mean(cosines.max(1) >= 0.99),
    }
    return {name: float(value) for name, value in found.items() if others or "stab" not in name}
