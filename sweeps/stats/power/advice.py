"""Power analysis: the repeats that would detect a given difference, estimated from a pilot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import combinations, islice
from statistics import fmean

import scipy

from sweeps.core import InputError, Metric
from sweeps.stats.entries import Measurand
from sweeps.stats.inference.components import components
from sweeps.stats.inference.influence import Anova, Influence
from sweeps.stats.inference.intervals import ALPHA, POWER
from sweeps.stats.inference.quantities import share_tied
from sweeps.stats.metric_names import resolve_metric, stem_of
from sweeps.stats.panel import Panel
from sweeps.stats.power.designs import MAX_CLUSTERS, BoundedMeans, Costs, PairNoise, Pricing, Size, cheapest
from sweeps.stats.scores.cells import Cells

_SEED_RANGE = 0.8
"""The confidence level of the interval for the seed variance."""
_MOST_PAIRS = 200
_VARIANCES = ("seed", "paired", "seed_x_item", "generation", "judge")


@dataclass(frozen=True)
class Scenario:
    name: str
    """`low`, `measured` or `high`: where the seed variance lies in the range that the pilot allows."""
    seed_sd: float
    size: Size | None
    """The cheapest design with enough power. None if there is none within the limits."""
    cost_s: float | None
    new_clusters: int
    """How many more clusters it needs than the suite has."""


@dataclass(frozen=True)
class Advice:
    of: Measurand
    resolve: float
    alpha: float
    trained: int
    """How many of the two candidates in a comparison have seeds."""
    now: Size
    power_now: float
    costs: Costs
    scenarios: list[Scenario]
    beyond_passes: dict[str, float] | None
    """If no number of passes would do: the share of the noise that is left, from `seeds` and from `items`."""
    unseparated: list[str]
    """Of `generation` and `judge`, those that the pilot did not repeat. More of them is never advised."""


def advise(
    panel: Panel,
    resolve: float,
    costs: Costs,
    metric: str | None = None,
    comparisons: int = 1,
    available: Mapping[str, int] | None = None,
) -> Advice:
    """The cheapest design that detects a difference of `resolve`, for a low, measured and high seed variance.

    `available` holds the clusters that each suite could give. Default: as many as are wanted.
    """
    of = _measurand(panel, metric)
    if comparisons < 1 or not all(0 <= cost < 1e12 for cost in astuple(costs)):
        raise InputError("comparisons must be at least 1, and each cost a finite number of seconds, 0 or more.")
    if not 0 < resolve < of.metric.bounds[1] - of.metric.bounds[0]:
        hint = " Give a rate as a fraction: 0.02 is 2 points." if of.metric.is_rate else ""
        raise InputError(f"a difference of {resolve:g} in {of.metric.name} cannot be resolved.{hint}")
    cells, seeded = _cells(panel, of)
    pilot = [cells[name] for name in seeded or cells]
    now = _size(pilot)
    noise = pair_noise(panel, of, resolve)
    alpha = ALPHA / comparisons
    pricing = _pricing(panel, of, costs, now, cells, seeded)
    held = panel.question.fixed_items or now.clusters == 1
    in_suite = now.clusters if held else max((available or {}).get(of.suite or "", MAX_CLUSTERS), now.clusters)

    scenarios = []
    for name, seed in _seed_variances(noise, now, sum(len(scores.seeds) - 1 for scores in pilot)).items():
        assumed = replace(noise, seed=seed)
        size = cheapest(assumed, pricing, resolve, alpha, now, in_suite)
        if size is None and not held:
            size = cheapest(assumed, pricing, resolve, alpha, now, MAX_CLUSTERS)
        extra = max(size.clusters - in_suite, 0) if size else 0
        scenarios.append(Scenario(name, math.sqrt(seed), size, pricing.cost(size) if size else None, extra))
    repeated = {"generation": any(scores.passes.generation is not None for scores in pilot)}
    repeated["judge"] = any(scores.passes.judge is not None for scores in pilot)
    return Advice(
        of=of,
        resolve=resolve,
        alpha=alpha,
        trained=noise.trained,
        now=now,
        power_now=noise.power(now, resolve, alpha),
        costs=costs,
        scenarios=scenarios,
        beyond_passes=_beyond_passes(noise, now, resolve, alpha),
        unseparated=[source for source, was in repeated.items() if not was],
    )


def _measurand(panel: Panel, metric: str | None) -> Measurand:
    if metric in panel.design.composites:
        raise InputError(f"{metric} is a composite. Ask for advice on each metric that it is made of.")
    measured = {of.reference: of for of in panel.scored if panel.is_plain(of)}  # of several steps, the last
    if metric and stem_of(metric) != metric and not any(of.is_named(metric) for of in measured.values()):
        raise InputError(f"{metric} is derived. Ask for advice on {stem_of(metric)}.")
    return measured[resolve_metric(metric, list(measured), "metric") if metric else next(iter(measured))]


def _cells(panel: Panel, of: Measurand) -> tuple[dict[str, Cells], list[str]]:
    """Each candidate's cells, and the names of those with several seeds."""
    cells = {name: scored.cells for name, scored in panel.scored[of].items() if scored.cells}
    return cells, [name for name, scores in cells.items() if len(scores.seeds) > 1]


def _size(pilot: Sequence[Cells]) -> Size:
    if not pilot:
        raise InputError("the pilot has no scores yet.")
    full = max(pilot, key=lambda cells: cells.fit.scored)
    clusters = len(Anova.of(full).clusters.codes)
    return Size(len(full.seeds), clusters, full.passes.most_generations, full.passes.most_judge_passes)


def pair_noise(panel: Panel, of: Measurand, difference: float) -> PairNoise:
    """The noise of a difference between two candidates, pooled over all pairs.

    Two fine-tunes are the harder pair to separate, so it is theirs if there are two.
    """
    cells, seeded = _cells(panel, of)
    if len(cells) < 2:
        raise InputError(f"advice needs two candidates with scores of {of}, to see how they differ from item to item.")
    lone = [name for name in cells if name not in seeded]
    if not seeded and set(lone) - panel.design.untrained - panel.design.given:
        raise InputError("one seed says nothing of seed noise. Run a pilot with at least 2: repeats.seeds=3.")
    pairs = [(seeded[0], name) for name in lone] if len(seeded) == 1 else combinations(seeded or lone, 2)
    pilot = [cells[name] for name in seeded or lone]

    measured = [(scores, components(scores), len(Anova.of(scores).clusters.codes)) for scores in pilot]

    def pooled(source: str) -> float:
        """A source's variance in one cluster's mean, averaged over the pilot's candidates."""
        per_cluster = []
        for scores, variances, clusters in measured:
            variance = variances[source] or 0
            if source == "seed_x_cluster":
                variance *= scores.concentration * clusters
            elif source != "seed":
                variance *= 1 / len(scores.items) * clusters
            per_cluster.append(variance)
        return fmean(per_cluster)

    seed_x_item = pooled("seed_x_cluster") + pooled("seed_x_item")
    noise = PairNoise(min(len(seeded), 2), pooled("seed"), 0.0, seed_x_item, pooled("generation"), pooled("judge"))
    paired = []
    tied = []
    for pair in islice(pairs, _MOST_PAIRS):
        first, second = (mean.anova for value in panel.quantities(of, pair) or [] for mean in value.up)
        between = Influence.sum([(1, first.clusters), (-1, second.clusters)]).variance
        paired.append((between - first.residuals.variance - second.residuals.variance) * len(first.clusters.codes))
        tied.append(share_tied(Influence.sum([(1, first.cluster_means), (-1, second.cluster_means)]).amounts))
    if not panel.question.fixed_items:
        noise = replace(noise, paired=max(fmean(paired) - (2 - noise.trained) * noise.from_passes(_size(pilot)), 0))
    if not any(getattr(noise, name) for name in _VARIANCES):
        raise InputError(f"{of} never varied in the pilot, so it says nothing of the noise. Run a larger one.")
    return _at_their_levels(noise, of.metric, [scores.fit.mean for scores in pilot], difference, fmean(tied))


def _at_their_levels(noise: PairNoise, metric: Metric, means: list[float], difference: float, tied: float) -> PairNoise:
    """The noise, scaled to the levels of two rates that differ by this much.

    They cannot both be as rare as a pilot's may be, and a commoner rate is noisier.
    """
    low, high = metric.bounds
    span = high - low
    if not math.isfinite(span):
        return noise
    is_near_low = fmean(means) < low + span / 2
    distances = [mean - low if is_near_low else high - mean for mean in means]
    inward = [min(max(distance, 0), span) for distance in distances]
    near = min(max(fmean(inward) - difference / 2, min(inward)), span - difference)
    seen = fmean(level * (span - level) for level in inward)
    would_be = fmean(level * (span - level) for level in (near, near + difference))
    scale = would_be / seen if seen else 1.0
    scaled = {name: scale * getattr(noise, name) for name in _VARIANCES}
    return replace(noise, **scaled, levels=BoundedMeans(near, near + difference, span, tied**scale))


def _seed_variances(noise: PairNoise, now: Size, df: int) -> dict[str, float]:
    if not noise.trained:
        return {"measured": 0.0}
    inherited = (noise.seed_x_item + noise.from_passes(now)) / now.clusters
    tail = (1 - _SEED_RANGE) / 2
    quantiles = scipy.special.chdtri(df, [tail, 1 - tail])
    low, high = (max((noise.seed + inherited) * df / quantile - inherited, 0) for quantile in quantiles)
    return {"low": float(low), "measured": noise.seed, "high": float(high)}


def _pricing(
    panel: Panel, of: Measurand, costs: Costs, now: Size, cells: Mapping[str, Cells], seeded: list[str]
) -> Pricing:
    items = {
        other.suite: max((len(scores.cells.items) for scores in scored.values() if scores.cells), default=0)
        for other, scored in panel.scored.items()
        if not other.slice
    }
    suite_items = items.pop(of.suite)
    return Pricing(costs, len(seeded), len(cells) - len(seeded), suite_items / now.clusters, sum(items.values()), now)


def _beyond_passes(noise: PairNoise, now: Size, resolve: float, alpha: float) -> dict[str, float] | None:
    if replace(noise, generation=0, judge=0).power(now, resolve, alpha) >= POWER:
        return None
    seeds = noise.trained * (noise.seed + noise.seed_x_item / now.clusters) / now.seeds
    items = noise.paired / now.clusters
    return {"seeds": seeds / (seeds + items), "items": items / (seeds + items)} if seeds else {"seeds": 0, "items": 1}
