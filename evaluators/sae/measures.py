"""Measures of an SAE: reconstruction, recovery of the true features, and stability across seeds."""

from itertools import combinations
from statistics import fmean

import numpy as np

from evaluators.sae.usage import DictionaryMeasure, Usage, dictionaries_of, item_ratios, item_sums, matched_cosines
from sweeps.core import Activations, DataSet, Features, Matrix, MeasureRun, Metric, Score, read_held_out_activations

RECOVERED_AT = 0.9
_DENSE_ABOVE = 0.1
_LOG_DENSITY_EDGES = np.linspace(-8, 0, 33)


class Fit(DictionaryMeasure):
    """An SAE's explained variance, L0 and dead latents on held-out activations. Each block of rows is an item, so
    that intervals cover the sampling noise of the rows."""

    def metrics(self) -> list[Metric]:
        return [
            Metric("explained_variance", low=None, high=None),
            Metric("l0", "lower", low=None, high=None),
            Metric("dead_share", "lower"),
        ]

    def measure(self, run: MeasureRun) -> list[Score]:
        [dictionary] = dictionaries_of(run)
        items = read_held_out_activations(run.data)
        rows = np.concatenate(items)
        usage = Usage.of(dictionary, rows)
        squares = np.square(rows - rows.mean(0, np.float64)).sum(1)
        unexplained = item_ratios(item_sums(usage.errors, items), item_sums(squares / squares.mean(), items))
        l0s = item_ratios(item_sums(usage.l0, items), np.array([len(item) for item in items]))
        scores = [Score("dead_share", float(np.mean(usage.energy == 0)))]
        for item, (error, l0) in enumerate(zip(unexplained, l0s, strict=True)):
            scores += [Score("explained_variance", 1 - error, f"rows {item}"), Score("l0", l0, f"rows {item}")]
        return scores


class Geometry(DictionaryMeasure):
    """How like held-out rows their reconstructions are, in direction and in norm, and how often latents fire. The
    report draws the histogram of those densities."""

    def metrics(self) -> list[Metric]:
        return [
            Metric("cosine", low=None, high=None),
            Metric("norm_ratio", low=None, high=None),
            Metric("dense_share", "lower"),
        ]

    def measure(self, run: MeasureRun) -> list[Score]:
        [dictionary] = dictionaries_of(run)
        items = read_held_out_activations(run.data)
        usage = Usage.of(dictionary, np.concatenate(items))
        sizes = np.array([len(item) for item in items])
        counts, edges = np.histogram(np.log10(usage.densities[usage.densities > 0]), _LOG_DENSITY_EDGES)
        run.findings[0] = {"log10_density_edges": edges.tolist(), "latents": counts.tolist()}
        scores = [Score("dense_share", float(np.mean(usage.densities > _DENSE_ABOVE)))]
        for metric, per_row in (("cosine", usage.cosines), ("norm_ratio", usage.norm_ratios)):
            values = item_ratios(item_sums(per_row, items), sizes)
            scores += [Score(metric, value, f"rows {item}") for item, value in enumerate(values)]
        return scores


class Recovery(DictionaryMeasure):
    """The mean cosine of the true features with their matched decoder directions, and the fraction at 0.9 or more."""

    def skips(self, data: DataSet, seeds: int) -> str | None:
        return "the true features are not known" if isinstance(data, Activations) and not data.has_features else None

    def metrics(self) -> list[Metric]:
        return [Metric("recovery"), Metric("share_recovered")]

    def measure(self, run: MeasureRun) -> list[Score]:
        [dictionary] = dictionaries_of(run)
        cosines = matched_cosines(Features.read(run.truth).rows, dictionary.leading_atoms)
        return [Score("recovery", cosines.mean()), Score("share_recovered", float(np.mean(cosines >= RECOVERED_AT)))]


class Stability(DictionaryMeasure):
    """The mean signed cosine of an SAE's live decoder directions with their matches in another seed, over all pairs.

    Pairs share seeds, so an interval over them would be too narrow. Each seed's value is therefore its jackknife
    pseudo-value, which can exceed 1. The mean of the pseudo-values equals the mean over pairs.
    """

    across_seeds = True

    def skips(self, data: DataSet, seeds: int) -> str | None:
        return "it needs two seeds" if seeds < 2 else None

    def metrics(self) -> list[Metric]:
        return [Metric("stability", low=None, high=None)]

    def measure(self, run: MeasureRun) -> list[Score]:
        dictionaries = dictionaries_of(run)
        rows = np.concatenate(read_held_out_activations(run.data))
        live = [dictionary.atoms[Usage.of(dictionary, rows).energy > 0] for dictionary in dictionaries]
        seeds = len(live)
        if not all(map(len, live)):
            return [Score("stability", None, checkpoint=seed) for seed in range(seeds)]
        pairs = {(a, b): _similarity(live[a], live[b]) for a, b in combinations(range(seeds), 2)}
        mean = fmean(pairs.values())
        if seeds == 2:  # one pair is one draw
            return [Score("stability", mean)]
        scores = []
        for seed in range(seeds):
            leave_one_out = fmean(value for pair, value in pairs.items() if seed not in pair)
            scores.append(Score("stability", seeds * mean - (seeds - 1) * leave_one_out, checkpoint=seed))
        return scores


def _similarity(first: Matrix, second: Matrix) -> float:
    """The mean matched cosine of the atoms of both sets. One without a match counts as 0."""
    return 2 * float(matched_cosines(first, second).sum()) / (len(first) + len(second))
