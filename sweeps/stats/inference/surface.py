"""The noise of a grid's cells, from how they scatter about a smooth surface through their neighbours.

Far from the optimum a real grid is rough, and that roughness is not the noise of the cells near it. So the grid is
peeled like an onion, its worst outer level first, and outer layers count only while they scatter as the core does.
Levels are peeled by their means, which are independent of the scatter. To pick cells by their own scores would hide it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise, permutations
from typing import NamedTuple, Self

import numpy as np
import scipy
from numpy.typing import NDArray

from sweeps.stats.scores.columns import Floats
from sweeps.stats.scores.grid import Grid

Mask = NDArray[np.bool_]

_LEAST_DF = 2
"""With fewer, as in a 2 × 2 grid, an interval would span nearly everything."""
_LEAST_CORE_DF = 4
_LEAST_DF_BESIDE_INTERACTIONS = 5
_UNLIKE_P = 0.005
"""The p-value of the F test from which a layer's scatter is unlike that of the cells within it."""
_NOISIER_LEVEL_P = 0.025
_CLEARLY_WORSE_SES = 4
_MOST_OVER_CORE = 4
"""The most variance, over the core's, of cells that are clearly worse as a group. The rest is the slope's roughness."""
_MOST_PEELS_OF_A_SETTING = 8


class SumOfSquares(NamedTuple):
    """A sum of squares, with its degrees of freedom."""

    total: float
    df: float

    @property
    def variance(self) -> float:
        return self.total / self.df if self.df else 0.0

    def plus(self, other: Self) -> "SumOfSquares":
        return SumOfSquares(self.total + other.total, self.df + other.df)

    def less(self, other: Self) -> "SumOfSquares":
        return SumOfSquares(max(self.total - other.total, 0), self.df - other.df)

    def p_of_exceeding(self, other: Self) -> float:
        """The one-sided p-value of the F test that this variance is the larger."""
        if not (self.df and other.df and self.variance):
            return 1.0
        return float(scipy.special.fdtrc(self.df, other.df, self.variance / other.variance)) if other.total else 0.0


@dataclass(frozen=True)
class Region:
    """Cells whose noise is alike."""

    members: list[str]
    neighbours: list[str]
    """The members, and the cells that lie nearer to the optimum."""
    scatter: SumOfSquares
    """The variance of one run about the surface."""
    by_cluster: float
    """The part of that variance that the noise of single items explains."""


@dataclass(frozen=True)
class ObservedCell:
    """What is known of a cell, on the scale of one run."""

    gain: float
    """Its mean, with the sign by which higher is better."""
    seeds: int
    between_seeds: SumOfSquares
    clusters: NDArray[np.int64]
    by_cluster: Floats
    """The influence of each of those clusters on its mean."""


def regions_of(grid: Grid, cells: Sequence[ObservedCell]) -> list[Region]:
    """The regions of a grid. Of those that have a cell, the last counts. Empty if there are too few cells."""
    if not grid.levels:
        return []
    surface = _Surface(grid, cells)
    windows: list[_Window] = []
    for inside in _peeled(surface.places, grid, surface.gains):
        window = surface.window(inside)
        if window.scatter.df < (_LEAST_CORE_DF if windows else _LEAST_DF):
            break
        windows.append(window)
    edges = list(_edges(windows[::-1]))
    if not edges:
        return []
    core = edges[0]
    regions = [surface.region(core.cells, core, core.scatter)]
    regions += [surface.layer(outer, inner, core) for inner, outer in pairwise(edges)]
    return regions + sorted(_noisier_levels(surface, core), key=lambda region: region.scatter.variance)


class _Window(NamedTuple):
    cells: Mask
    scatter: SumOfSquares
    noise: SumOfSquares
    """The scatter about the surface, and that between the seeds of each cell."""


class _Surface:
    def __init__(self, grid: Grid, cells: Sequence[ObservedCell]) -> None:
        self.gains = np.array([cell.gain for cell in cells])
        self.places: dict[str, NDArray[np.int64]] = {}
        """For each setting: each cell's level, as its place among the levels."""
        for setting, levels in grid.levels.items():
            order = {level: place for place, level in enumerate(grid.numbers.get(setting, levels))}
            self.places[setting] = np.array([order[cell[setting]] for cell in grid.cells.values()])
        self._names = np.array(list(grid.cells), object)
        self._weights = np.sqrt([cell.seeds for cell in cells])[:, None]
        self._terms = self._weights * _terms(grid)
        self._between_seeds = np.array([cell.between_seeds for cell in cells], float)
        self._by_cluster = self._weights * _cluster_table(cells)

    def window(self, cells: Mask) -> _Window:
        scatter = _residual_squares(self._terms[cells], (self._weights * self.gains[:, None])[cells])
        return _Window(cells, scatter, scatter.plus(SumOfSquares(*self._between_seeds[cells].sum(0))))

    def region(self, members: Mask, window: _Window, scatter: SumOfSquares) -> Region:
        by_cluster = _residual_squares(self._terms[window.cells], self._by_cluster[window.cells]).variance
        return Region(list(self._names[members]), list(self._names[window.cells]), scatter, by_cluster)

    def layer(self, outer: _Window, inner: _Window, core: _Window) -> Region:
        """The cells that one window has beyond another."""
        members = outer.cells & ~inner.cells
        of_layer = outer.scatter.less(inner.scatter)
        variance = max(of_layer.variance, outer.scatter.variance)
        gap = self.gains[inner.cells].mean() - self.gains[members].mean()
        if gap > _CLEARLY_WORSE_SES * np.sqrt(variance / (self._weights[members] ** 2).sum()):
            variance = min(variance, _MOST_OVER_CORE * core.scatter.variance or variance)
        return self.region(members, outer, SumOfSquares(variance * outer.scatter.df, outer.scatter.df))


def _noisier_levels(surface: _Surface, core: _Window) -> Iterator[Region]:
    """The levels within the core whose cells scatter more than the rest of it."""
    for place in surface.places.values():
        levels = np.unique(place[core.cells])
        if 1 < len(levels) <= core.cells.sum() / 2:
            for level in levels:
                rest = surface.window(core.cells & (place != level))
                if core.noise.less(rest.noise).p_of_exceeding(rest.noise) < _NOISIER_LEVEL_P:
                    yield surface.layer(core, rest, core)


def _edges(windows: Sequence[_Window]) -> Iterator[_Window]:
    """Of ever larger windows, the last one of each region."""
    inside = SumOfSquares(0, 0)
    for window, larger in pairwise(windows):
        region = window.noise.less(inside)
        layer = larger.noise.less(window.noise)
        if region.df >= _LEAST_DF and min(layer.p_of_exceeding(region), region.p_of_exceeding(layer)) < _UNLIKE_P:
            inside = window.noise
            yield window
    yield from windows[-1:]


def _peeled(places: Mapping[str, NDArray[np.int64]], grid: Grid, gains: Floats) -> Iterator[Mask]:
    """The whole grid, and then what is left as its worst outer level is peeled off, again and again."""
    window = np.ones(len(gains), bool)
    while True:
        yield window
        layers = []
        for setting, place in places.items():
            left = np.unique(place[window])
            if len(left) > 1 and setting in grid.numbers:
                count = max(len(left) // _MOST_PEELS_OF_A_SETTING, 1)
                layers += [window & (place < left[count]), window & (place >= left[-count])]
            elif len(left) > 1:
                layers += [window & (place == level) for level in left]
        if not layers:
            return
        window = window & ~min(layers, key=lambda layer: gains[layer].mean())


def _terms(grid: Grid) -> Floats:
    """The surface: each setting's main effect, and as many of the products of two settings as the grid can afford.

    A number with too many levels for an effect of each gets a parabola. Numbers count by their logs, if positive.
    The products are those of slopes first, and then those of one setting's curvature with another's slope.
    """
    columns = [np.ones((len(grid.cells), 1))]
    slopes = {}
    for setting, levels in grid.levels.items():
        cell_levels = np.array([cell[setting] for cell in grid.cells.values()], object)
        indicators = (cell_levels[:, None] == np.array(levels[1:], object)).astype(float)
        if setting not in grid.numbers:
            slopes[setting] = indicators
            columns.append(indicators)
            continue
        values = np.array([grid.numbers[setting][level] for level in cell_levels])
        position = np.log(values) if values.min() > 0 else values
        line = ((position - position.mean()) / (position.std() or 1))[:, None]
        slopes[setting] = line
        columns.append(indicators if 2 * len(levels) <= len(cell_levels) else np.hstack([line, line**2]))
    spare = len(grid.cells) - sum(column.shape[1] for column in columns)
    spare -= max(_LEAST_DF_BESIDE_INTERACTIONS, spare // 2)
    curved = [setting for setting, levels in grid.numbers.items() if len(levels) > 3]
    products = sorted((_products(*pair) for pair in combinations(slopes.values(), 2)), key=np.size)
    for setting, other in permutations(slopes, 2):
        if setting in curved:
            products.append(_products(slopes[setting] ** 2, slopes[other]))
    for product in products:
        spare -= product.shape[1]
        if spare >= 0:
            columns.append(product)
    return np.hstack(columns)


def _products(first: Floats, second: Floats) -> Floats:
    return (first[:, :, None] * second[:, None, :]).reshape(len(first), -1)


def _residual_squares(terms: Floats, values: Floats) -> SumOfSquares:
    """What a least-squares fit leaves of each column of values, summed."""
    basis, singular_values, _ = np.linalg.svd(terms, full_matrices=False)
    basis = basis[:, singular_values > 1e-9 * singular_values.max()]
    residuals = values - basis @ (basis.T @ values)
    total = float((residuals**2).sum())
    return SumOfSquares(total if total > 1e-24 * float((values**2).sum()) else 0.0, len(terms) - basis.shape[1])


def _cluster_table(cells: Sequence[ObservedCell]) -> Floats:
    clusters = np.unique(np.concatenate([cell.clusters for cell in cells] or [np.zeros(0, np.int64)]))
    table = np.zeros((len(cells), len(clusters)))
    for row, cell in zip(table, cells, strict=True):
        row[clusters.searchsorted(cell.clusters)] = cell.by_cluster
    return table
