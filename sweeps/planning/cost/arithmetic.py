"""How long units should take where nothing has been timed: their tokens, at the rates of a card's data sheet."""

from sweeps.jobs.prepare import Assemble
from sweeps.planning.cost.tokens import single_turn_tokens
from sweeps.planning.units.graph import Graph
from sweeps.primitives.cards import Span
from sweeps.store import Unit

LEAST_REPLY_SHARE = 0.25
"""The share of their limit that replies are taken to use at least."""
_TRIAL_OVERHEAD_S = Span(1, 10)
"""To read a trial's inputs, and to store its outputs."""
_GUESSED_ROW_TOKENS = Span(128, 512)
_LEAST_SHARE_OF_PROBES = 0.5
"""The share of a recipe's probes that are taken to become rows."""


def worker_seconds(graph: Graph, unit: Unit) -> Span | None:
    """The time that one worker needs for a unit. None if its component gives no rate."""
    estimate = graph.estimates.get(unit.key)
    if estimate is None or estimate.token_seconds is None:
        return None
    if graph.jobs[unit.key].needs.service:
        tokens = single_turn_tokens(graph, unit, LEAST_REPLY_SHARE)
        reading = (estimate.prompt_token_seconds or estimate.token_seconds).times(*tokens.prompts)
        return reading.plus(estimate.token_seconds.times(*tokens.replies))
    read_tokens = Span(estimate.tokens, estimate.tokens) if estimate.tokens else _guessed_tokens(graph, unit)
    return read_tokens and estimate.token_seconds.times(*read_tokens).plus(_TRIAL_OVERHEAD_S)


def _guessed_tokens(graph: Graph, unit: Unit) -> Span | None:
    """The tokens of a run on rows that a recipe has yet to build."""
    recipe = graph.jobs.get(unit.inputs.get("data", ""))
    settings = graph.settings[unit.settings]
    if steps := graph.estimates[unit.key].steps:
        return _GUESSED_ROW_TOKENS.times(steps * settings.get("trainer.batch_size", 1))
    if not isinstance(recipe, Assemble):
        return None
    probes = sum(len(block) for blocks in recipe.probes.values() for block in blocks)
    rows = probes * settings.get("trainer.epochs", 1)
    return _GUESSED_ROW_TOKENS.times(_LEAST_SHARE_OF_PROBES * rows, rows)
