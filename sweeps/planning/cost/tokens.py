"""How many tokens a block will send and get back, before any of it has run."""

from dataclasses import dataclass

from sweeps.jobs.generate import Generate
from sweeps.jobs.judge import Grade
from sweeps.planning.units.graph import Graph
from sweeps.primitives.cards import Span
from sweeps.store import Unit

CHARS_PER_TOKEN = 4
_MOST_CHARS_PER_TOKEN = 6


@dataclass(frozen=True)
class Tokens:
    prompts: Span
    replies: Span


def tokens_of(graph: Graph, unit: Unit, least_share: float) -> Tokens | None:
    """Replies take from `least_share` of their limit to all of it.

    None for a suite that asks the model itself, which may take any number of turns.
    """
    job = graph.jobs[unit.key]
    if isinstance(job, Generate) and job.suite:
        return None
    return single_turn_tokens(graph, unit, least_share)


def single_turn_tokens(graph: Graph, unit: Unit, least_share: float) -> Tokens:
    job = graph.jobs[unit.key]
    if isinstance(job, Generate):
        chars = sum(len(str(turn.get("content"))) for item in job.items for turn in item.messages)
        chars += len(job.model.system_prompt or "") * len(job.items)
        return Tokens(_of_text(chars), _of_replies(job.decoding.reply_tokens, least_share).times(len(job.items)))
    prompts = replies = Span(0, 0)
    if isinstance(job, Grade):
        prompts = _of_text(len(job.grader.rubric.template) * len(job.items) if job.grader.rubric else 0)
        for key in unit.inputs.values():  # a judge may be shown only the opening of what it grades
            graded = single_turn_tokens(graph, graph.units[key], least_share)
            prompts = prompts.plus(graded.prompts.plus(graded.replies).times(least_share, 1))
        prompts = prompts.times(1, max(len(job.needs.decodings), 1))
        for decoding in job.needs.decodings:
            replies = replies.plus(_of_replies(decoding.reply_tokens, least_share).times(len(job.items)))
    return Tokens(prompts, replies)


def _of_text(chars: int) -> Span:
    return Span(chars / _MOST_CHARS_PER_TOKEN, chars / CHARS_PER_TOKEN)


def _of_replies(limit: int, least_share: float) -> Span:
    return Span(max(least_share * limit, 1), limit)
