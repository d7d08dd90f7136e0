"""A report's conclusion: the one decision in sentences, with what speaks against it first."""

from collections.abc import Sequence

from sweeps.core import counted, short_list
from sweeps.stats.design import Design
from sweeps.stats.entries import Analysis, Choice, Comparison, Estimate, Measurand, best_of, with_means

_FAR_BEHIND_RIVAL = 0.2
_FAR_BEHIND_BASELINE = 0.1
"""The gaps in a rate that a headline names, even if a few seeds cannot show them."""
_MOST_DRAWBACKS = 3
_VERBS = {"better": "beats", "worse": "trails", "no worse": "is no worse than", "equivalent": "is equivalent to"}


def conclusions_of(analysis: Analysis, design: Design) -> list[str]:
    """Sentences on the winner, or on why there is none. The report and `export` both say these."""
    choice = analysis.choice
    winner = analysis.winner
    if not choice:
        return []
    if not winner:
        if choice.contenders and not choice.best_guess:
            return [f"{choice.no_winner} {_named(choice.contenders)} could, within noise."]
        return [f"{choice.no_winner}"]
    judged = [estimate for estimate in with_means(analysis.estimates) if _decides(estimate, choice)]
    # Each candidate counts in its worst context.
    estimates = {estimate.candidate: estimate for estimate in sorted(judged, key=lambda estimate: -estimate.gain)}
    for estimate in judged:
        if estimate.candidate == winner.candidate and estimate.of == winner.of:
            estimates[winner.candidate] = estimate
    pick = estimates[winner.candidate]
    if choice.constraints:
        sentences = _under_constraints(choice, estimates, analysis, design)
    else:
        sentences = [_with_drawbacks(pick, _headline(pick, choice, analysis, design), analysis, design)]
    if winner.among > 1 and winner.low is not None:
        metric = winner.of.metric
        fresh = "seeds" if design.can_add_seeds(winner.candidate) else "items"
        expected = f"{metric.show(winner.mean)} {metric.show_interval(winner.low, winner.high)}"
        sentences.append(f"On new {fresh}, expect {expected} of {winner.candidate}, the pick of {winner.among:,}.")
    return sentences


def _decides(estimate: Estimate, choice: Choice) -> bool:
    """Whether it is of the objective, at its candidate's best step and in any context."""
    of = estimate.of
    is_objective = of.reference == choice.of.reference and of.judge == choice.of.judge
    return is_objective and of.step == choice.steps.get(estimate.candidate)


def _under_constraints(choice: Choice, estimates: dict[str, Estimate], analysis: Analysis, design: Design) -> list[str]:
    limits = " and ".join(choice.constraints)
    sentences = []
    if choice.best_guess and choice.shown != choice.best_guess:
        guess = estimates[choice.best_guess]
        doubt = (
            f"{guess.candidate} is the best guess, with {guess.of} {_value(guess)}, but is not shown to meet {limits}."
        )
        if not choice.shown:
            doubt += " No candidate is."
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
    name = best.candidate
    others = [other for other in analysis.estimates if other.of == best.of and other.candidate != name]
    baseline = design.baselines.get(name)
    against = _against_baseline(name, analysis, design).get(best.of)
    stands_alone = not others and len(choice.within) <= 1
    trails_baseline = against is not None and against.diff * best.of.metric.sign < 0
    if stands_alone or trails_baseline:
        sentence = f"{name} has {_value(best)} {best.of}"
    else:
        sentence = f"{name} has the best {best.of}, {_value(best)}"
    scope = list(choice.scope)
    if any(other.absent or (other.diverged and other.seeds) for other in others):
        scope.insert(0, "of the candidates with all their runs")
    if scope:
        sentence = f"{', and '.join(scope).capitalize()}, {sentence}"

    bases = [other.candidate for other in others if other.candidate in design.bases and other.near_best]
    rivals = [rival for rival in (*bases, *choice.contenders) if rival != name]
    if against and against.verdict != "cannot tell":
        sentence += f", and {_VERBS[against.verdict]} {baseline}"
        if against.about == "checkpoints":
            sentence += " as this checkpoint"
        rivals = [rival for rival in rivals if rival != baseline]
    elif against and baseline not in rivals:
        rivals.insert(0, against.b)
    return f"{sentence}, but is not significantly different from {_named(rivals)}." if rivals else f"{sentence}."


def _against_baseline(name: str, analysis: Analysis, design: Design) -> dict[Measurand, Comparison]:
    baseline = design.baselines.get(name)
    return {pair.of: pair for pair in analysis.comparisons if pair.a == name and pair.b == baseline}


def _with_drawbacks(best: Estimate, sentence: str, analysis: Analysis, design: Design) -> str:
    """The sentence, after one on the other metrics in which its candidate is shown to be worse, or is far behind."""
    name = best.candidate
    baseline = design.baselines.get(name)
    pairs = _against_baseline(name, analysis, design)
    scored = [entry for entry in with_means(analysis.estimates) if entry.of.metric.name not in design.undirected]
    behind: dict[str, list[str]] = {}
    for estimate in scored:
        if estimate.candidate != name or estimate.of.step != best.of.step:
            continue
        of = estimate.of
        pair = pairs.get(of)
        if of.reference == best.of.reference and not (pair and pair.verdict == "worse"):
            continue
        rivals = [rival for rival in scored if rival.of == of and rival.has_all_runs and rival.candidate != baseline]
        if drawback := _drawback(estimate, pair, best_of(rivals or [estimate])):
            how, amount = drawback
            behind.setdefault(how, []).append(f"{of} ({of.metric.show(amount, signed=True)})")
    if not behind:
        return sentence
    drawbacks = [f"{how} in {short_list(metrics)}" for how, metrics in behind.items()]
    if sentence.startswith(f"{name} "):
        sentence = f"It{sentence.removeprefix(name)}"
    return f"{name} {', and '.join(drawbacks[:_MOST_DRAWBACKS])}. {sentence}"


def _drawback(estimate: Estimate, against_baseline: Comparison | None, rival: Estimate) -> tuple[str, float] | None:
    """How a candidate is behind its baseline or its best rival in one metric, in words, and by how much."""
    metric = estimate.of.metric
    if pair := against_baseline:
        if pair.verdict == "worse":
            return f"is worse than {pair.b}", pair.diff
        if pair.verdict == "cannot tell" and metric.is_rate and -metric.sign * pair.diff >= _FAR_BEHIND_BASELINE:
            return f"may be worse than {pair.b}", pair.diff
    gap = (estimate.mean or 0) - (rival.mean or 0)
    if metric.is_rate:
        is_far_behind = -metric.sign * gap >= _FAR_BEHIND_RIVAL
    else:
        is_far_behind = gap != 0 and not (against_baseline or estimate.near_best)
    if not is_far_behind:
        return None
    verb = "may trail" if estimate.near_best else "trails"
    return f"{verb} {rival.candidate}", gap


def _value(estimate: Estimate) -> str:
    metric = estimate.of.metric
    interval = "" if estimate.low is None else f" {metric.show_interval(estimate.low, estimate.high)}"
    return metric.show(estimate.mean) + interval


def _named(names: Sequence[str]) -> str:
    return short_list(names) if len(names) <= 3 else counted(len(names), "other")
