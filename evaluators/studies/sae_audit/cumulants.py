"""Measures how much of the activations' non-Gaussian structure a set of atoms (decoder directions) explains.

If independent features f make the rows, the cumulant tensor of order n is a sum of the powers f⊗ⁿ, however dense they
are and whatever Gaussian noise is added. So what the atoms' powers cannot fit points at features that are missing.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

MAX_WIDTH = 32
"""The widest activations for which cumulants are computed. The fourth grows with the fourth power of the width."""

Floats = NDArray[np.float64]


class Cumulants:
    """The third and fourth cumulant tensors of centred activations."""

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
            total, noise = np.sum(tensor**2), np.sum((first - second) ** 2) / 4 + 1e-30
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
    covariance, squares = rows.T @ rows / len(rows), _outer_squares(rows.astype(np.float32))
    squares -= squares.mean(0)
    i, j, weights = _upper_triangle(rows.shape[1])
    gaussian = covariance[i][:, i] * covariance[j][:, j] + covariance[i][:, j] * covariance[j][:, i]
    return rows.T @ squares / len(rows), squares.T @ squares / len(rows) - gaussian * np.outer(weights, weights)


def _outer_squares(rows: NDArray[np.floating]) -> NDArray[np.floating]:
    """Each row's outer product with itself, without its mirrored half but with the same inner products."""
    i, j, weights = _upper_triangle(rows.shape[1])
    return np.asarray(rows[:, i] * rows[:, j] * weights.astype(rows.dtype))


def _upper_triangle(width: int) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
    i, j = np.triu_indices(width)
    return i, j, np.where(i == j, 1, np.sqrt(2))
