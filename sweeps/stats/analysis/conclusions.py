"""A report's conclusion: the one decision in sentences, with what speaks against it first."""

from collections.abc import Sequence

from sweeps.core import counted, short_list
from sweeps.stats.design import Design
from sweeps.stats.entries import Analysis, Choice, Estimate, best_of, with_means

_FAR_BEHIND_BASELINE, _FAR_BEHIND_RIVAL = 0.1, 0.2
"""The gaps in a rate that a headline names, even if a few seeds cannot show them."""


def conclusions_of(analysis: Analysis, design: Design) -> list[str]:
    """Sentences on the winner, or on why there is none. The report and `export` both say these."""
    choice, winner = analysis.choice, analysis.winner
    if not choice:
        return []
    if not winner:
        hope = (
            f" {_named(choice.contenders)} could, within noise." if choice.contenders and not choice.best_guess else ""
        )
        return [f"{choice.no_winner}{hope}"]
    judged = [estimate for estimate in with_means(analysis.estimates) if _decides(estimate, choice)]
    # Each candidate counts in its worst context.
    worst_last = sorted(judged, key=lambda estimate: -winner.of.metric.sign * (estimate.mean or 0))
    estimates = {estimate.candidate: estimate for estimate in worst_last}
    estimates |= {one.candidate: one for one in judged if (one.candidate, one.of) == (winner.candidate, winner.of)}
    pick = estimates[winner.candidate]
    if choice.constraints:
        sentences = _under_constraints(choice, estimates, analysis, design)
    else:
        sentences = [_with_drawbacks(pick, _headline(pick, choice, analysis, design), analysis, design)]
    if winner.among > 1 and winner.low is not None:
        metric = winner.of.metric
        fresh = "items" if winner.candidate in design.untrained | design.given else "seeds"
        expected = f"{metric.show(winner.mean)} {metric.show_interval(winner.low, winner.high)}"
        sentences.append(f"On new {fresh}, expect {expected} of {winner.candidate}, the pick of {winner.among:,}.")
    return sentences


def _decides(estimate: Estimate, choice: Choice) -> bool:
    """Whether it is of the objective, at its candidate's best step and in any context."""
    of = estimate.of
    return (of.reference, of.judge, of.step) == (
        choice.of.reference,
        choice.of.judge,
        choice.steps.get(estimate.candidate),
    )


def _under_constraints(choice: Choice, estimates: dict[str, Estimate], analysis: Analysis, design: Design) -> list[str]:
    limits = " and ".join(choice.constraints)
    sentences = []
    if choice.best_guess and choice.shown != choice.best_guess:
        guess = estimates[choice.best_guess]
        doubt = (
            f"{guess.candidate} is the best guess, with {guess.of} {_value(guess)}, but is not shown to meet {limits}."
        )
        doubt += "" if choice.shown else " No candidate is."
        sentences.append(_with_drawbacks(guess, doubt, analysis, design))
    if choice.shown:
        shown = estimates[choice.shown]
        claim = "is shown" if len(choice.within) == 1 else "is the best that is shown"
        scope = ", as this checkpoint" if "seed" in shown.unmeasured else ""
        sentence = f"{shown.candidate} {claim} to meet {limits}{scope}, with {shown.of} {_value(shown)}."
        sentences.append(_with_drawbacks(shown, sentence, analysis, design))
    if others := [name for name in choice.contenders if name not in (choice.best_guess, choice.shown)]:
        sentences.append(f"The true best could also be {_named(others)}.")
    return sentences


def _headline(best: Estimate, choice: Choice, analysis: Analysis, design: Design) -> str:
    others = [one for one in analysis.estimates if one.of == best.of and one.candidate != best.candidate]
    bases = [one.candidate for one in others if one.candidate in design.bases and one.near_best]
    rivals = [name for name in (*bases, *choice.contenders) if name != best.candidate]
    baseline = design.baselines.get(best.candidate)
    by_pair = {(pair.of, pair.a, pair.b): pair for pair in analysis.comparisons}
    against = by_pair.get((best.of, best.candidate, baseline)) if baseline else None
    if not (others or len(choice.within) > 1) or (against and against.diff * best.of.metric.sign < 0):
        sentence = f"{best.candidate} has {_value(best)} {best.of}"
    else:
        sentence = f"{best.candidate} has the best {best.of}, {_value(best)}"
    scope = list(choice.scope)
    if any(one.absent or (one.diverged and one.seeds) for one in others):
        scope.insert(0, "of the candidates with all their runs")
    if scope:
        sentence = f"{', and '.join(scope).capitalize()}, {sentence}"
    if against and against.verdict != "cannot tell":
        verbs = {"better": "beats", "worse": "trails", "no worse": "is no worse than", "equivalent": "is equivalent to"}
        sentence += f", and {verbs[against.verdict]} {baseline}"
        sentence += " as this checkpoint" if against.about == "checkpoints" else ""
        rivals = [name for name in rivals if name != baseline]
    elif against and baseline not in rivals:
        rivals = [str(baseline), *rivals]
    return f"{sentence}, but is not significantly different from {_named(rivals)}." if rivals else f"{sentence}."


def _with_drawbacks(best: Estimate, sentence: str, analysis: Analysis, design: Design) -> str:
    """The sentence, after one on the other metrics in which its candidate is shown to be worse, or is far behind."""
    name, baseline = best.candidate, design.baselines.get(best.candidate)
    pairs = {pair.of: pair for pair in analysis.comparisons if (pair.a, pair.b) == (name, baseline)}
    scored = [one for one in with_means(analysis.estimates) if one.of.metric.name not in design.undirected]
    behind: dict[str, list[str]] = {}
    for own in scored:
        metric, pair = own.of.metric, pairs.get(own.of)
        is_worse = pair is not None and pair.verdict == "worse"
        is_objective = own.of.reference == best.of.reference
        if own.candidate != name or own.of.step != best.of.step or (is_objective and not is_worse):
            continue
        rivals = [one for one in scored if one.of == own.of and one.has_all_runs]
        rival = best_of([one for one in rivals if one.candidate != baseline] or [own])
        gap = (own.mean or 0) - (rival.mean or 0)
        is_undecided = pair is not None and pair.verdict == "cannot tell"
        if pair and is_worse:
            how, amount = f"is worse than {baseline}", pair.diff
        elif pair and is_undecided and metric.is_rate and -metric.sign * pair.diff >= _FAR_BEHIND_BASELINE:
            how, amount = f"may be worse than {baseline}", pair.diff
        elif -metric.sign * gap >= _FAR_BEHIND_RIVAL if metric.is_rate else gap and not (pair or own.near_best):
            how, amount = f"{'may trail' if own.near_best else 'trails'} {rival.candidate}", gap
        else:
            continue
        behind.setdefault(how, []).append(f"{own.of} ({metric.show(amount, signed=True)})")
    if not behind:
        return sentence
    drawbacks = ", and ".join(f"{how} in {short_list(where)}" for how, where in list(behind.items())[:3])
    if sentence.startswith(f"{name} "):
        sentence = f"It{sentence.removeprefix(name)}"
    return f"{name} {drawbacks}. {sentence}"


def _value(estimate: Estimate) -> str:
    metric = estimate.of.metric
    interval = "" if estimate.low is None else f" {metric.show_interval(estimate.low, estimate.high)}"
    return metric.show(estimate.mean) + interval


def _named(names: Sequence[str]) -> str:
    return short_list(names) if len(names) <= 3 else counted(len(names), "other")
