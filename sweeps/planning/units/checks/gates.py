"""Checks of a sweep's contexts and gates, made before anything runs."""

from collections.abc import Mapping

from sweeps.config import Sweep
from sweeps.core import InputError, Metric, suggest
from sweeps.stats import resolve_metric
from sweeps.stats.checks.gates import Gate

Metrics = Mapping[tuple[str, str], Metric]


def check_contexts(sweep: Sweep, metrics: Metrics) -> list[str]:
    """Raise InputError for contexts that cannot apply, and return notes for the report."""
    contexts = sweep.contexts
    if not contexts:
        return []
    suites = list(dict.fromkeys(name for candidate in sweep.candidates for name in candidate.setup.suites))
    if not suites:
        raise InputError("contexts apply to suites, and this sweep has none.")
    for name in contexts.suites:
        if name not in suites:
            raise InputError(f"contexts.suites: {name} is not a suite. {suggest(name, suites)}")
    if contexts.cues:
        suite, _ = resolve_metric(contexts.cues.metric, list(metrics), "contexts.cues.metric")
        if suite not in suites or not contexts.covers(suite):
            raise InputError(f"contexts.cues.metric: {suite} is not put in contexts, so no factor can move it.")
    system_prompts = {candidate.setup.model.system_prompt for candidate in sweep.candidates}
    if "system" in contexts.factors and len(system_prompts) > 1:
        return ["Candidates differ in model.system_prompt, but a level of the factor system takes its place."]
    return []


def check_gate(name: str, gate: Gate, sweep: Sweep, metrics: Metrics) -> set[str]:
    """Raise InputError for a gate that cannot be decided, and return the suites and measures that it reads."""
    owner = f"gates.{name}"
    named = list(sweep.contexts.named) if sweep.contexts else []
    for setting, context in (("context", gate.context), ("training_context", gate.training_context)):
        if context is not None and context not in named:
            raise InputError(f"{owner}.{setting}: {context} is not a context. {suggest(context, named)}")
    if gate.leading_metric not in gate.bounds:
        offer = suggest(gate.leading_metric, gate.bounds)
        raise InputError(f"{owner}.behaviour_metric: {gate.behaviour_metric} has no bound. {offer}")
    read = set()
    for reference, bound in gate.bounds.items():
        if reference in sweep.composites:
            raise InputError(f"{owner}.bounds: {reference} is a composite. Bound the metrics that it is made of.")
        suite, metric_name = resolve_metric(reference, list(metrics), f"{owner}.bounds")
        metric = metrics[str(suite), metric_name]
        for limit in bound.limits(reference):
            if not metric.bounds[0] < limit.amount < metric.bounds[1]:
                raise InputError(
                    f"{owner}.bounds.{reference}: {limit.amount:g} is not inside the metric's range of {metric.low} to "
                    f"{metric.high}, so no interval could decide it."
                    + (" Rates are fractions." if metric.is_rate else "")
                )
        read.add(str(suite))
        is_suite = any(suite in candidate.setup.suites for candidate in sweep.candidates)
        in_contexts = bool(is_suite and sweep.contexts and sweep.contexts.covers(str(suite)))
        if in_contexts and gate.context is None:
            raise InputError(f"{owner} must say in which context its bounds hold. {suggest('', named)}")
        if not in_contexts and reference == gate.leading_metric and (gate.context or gate.training_context):
            raise InputError(f"{owner} names a context, but its behaviour, {reference}, is not measured in contexts.")
    return read
