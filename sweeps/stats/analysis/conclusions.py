"""A report's decision in sentences: what to choose, what that gains and costs, and how sure that is."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from sweeps.core import counted, short_list
from sweeps.stats.design import Design
from sweeps.stats.entries import Analysis, Choice, Comparison, Estimate, Measurand, best_of, with_means

CHOOSE = "Choose"
"""The first word of a decision that ends in a choice."""
_FAR_BEHIND_RIVAL = 0.2
_FAR_BEHIND_BASELINE = 0.1
"""The gaps in a rate that a decision names, even if a few seeds cannot show them."""
_MOST_NAMED = 3
_PHRASES = {
    "better": "beats",
    "equivalent": "is equivalent to",
    "no worse": "is no worse than",
    "cannot tell": "is not shown to differ from",
    "worse": "is worse than",
    "may be worse": "may be worse than",
}


def conclusions_of(analysis: Analysis, design: Design) -> list[str]:
    """The decision, and all that qualifies it. The report and `export` both say these."""
    return [*decision_of(analysis, design), *reservations_of(analysis, design)]


def decision_of(analysis: Analysis, design: Design) -> list[str]:
    """A sentence on the winner or on why there is none, and one on what it gains and costs."""
    choice = analysis.choice
    if not choice:
        return []
    if not analysis.winner:
        could = f" Within noise, {_named(choice.contenders)} could." if choice.contenders else ""
        return [f"{choice.no_winner}{'' if choice.best_guess else could}"]
    pick = Pick.of(analysis, design)
    headline = _under_constraints(pick) if choice.constraints else _without_constraints(pick)
    return [headline, *pick.balance()]


def reservations_of(analysis: Analysis, design: Design) -> list[str]:
    """Who else could be the best under the constraints, and what to expect of the winner once its luck is gone."""
    choice = analysis.choice
    winner = analysis.winner
    if not (choice and winner):
        return []
    sentences = []
    if choice.constraints and choice.best_guess and choice.best_guess != winner.candidate:
        guess = _deciding_estimates(analysis)[choice.best_guess]
        limits = " and ".join(choice.constraints)
        sentences.append(
            f"{guess.candidate} has a better {guess.of}, {_value(guess)}, but is not shown to meet {limits}."
        )
    others = [name for name in choice.contenders if name not in (choice.best_guess, choice.shown)]
    if choice.constraints and others:
        sentences.append(f"Within noise, the true best could also be {_named(others)}.")
    if winner.among > 1 and winner.low is not None:
        metric = winner.of.metric
        fresh = "seeds" if design.can_add_seeds(winner.candidate) else "items"
        expected = f"{metric.show(winner.mean)} {metric.show_interval(winner.low, winner.high)}"
        sentences.append(f"On new {fresh}, expect {expected} of {winner.candidate}, the pick of {winner.among:,}.")
    return sentences


def ablation_of(analysis: Analysis, design: Design) -> list[str]:
    """If the user named a baseline: a sentence on what the changes to it did."""
    if not design.set_against:
        return []
    pairs = [pair for pair in differences_in_table(analysis, design).values() if pair.a not in design.untrained]
    last_steps = {pair.a: pair.of.step for pair in sorted(pairs, key=lambda pair: pair.of.progress)}
    measurands = {pair.of.at_step(None) for pair in pairs}
    changes: dict[str, dict[str, list[str]]] = {}
    for pair in pairs:
        if pair.of.step == last_steps[pair.a] and pair.of.metric.name not in design.undirected:
            verdicts = changes.setdefault(pair.a, {})
            if pair.verdict in ("better", "worse"):
                verdicts.setdefault(pair.verdict, []).append(pair.of.at_step(None).title(measurands))
    if not changes:
        return []
    differing = [name for name, verdicts in changes.items() if verdicts]
    clauses = []
    for name in differing[:_MOST_NAMED]:
        ways = [f"{verdict} in {_listed(metrics)}" for verdict, metrics in changes[name].items()]
        clauses.append(f"{name} is {' and '.join(ways)}")
    if more := len(differing[_MOST_NAMED:]):
        clauses.append(f"the table marks {more:,} more")
    if alike := [name for name in changes if name not in differing]:
        clauses.append(f"no difference is shown for {_named(alike)}")
    baselines = set(design.set_against.values())
    baseline = min(baselines) if len(baselines) == 1 else "the baseline"
    when = " at the last step" if any(last_steps.values()) else ""
    return [f"Against {baseline}{when}, {'; '.join(clauses)}."]


def differences_in_table(analysis: Analysis, design: Design) -> dict[tuple[str, Measurand], Comparison]:
    """Each candidate less the one that the ablation table sets it against."""
    pairs = analysis.against_base
    if design.set_against:
        pairs = [pair for pair in analysis.comparisons if not pair.of.slice]
        pairs += [pair.reversed for pair in pairs if design.set_against.get(pair.b) == pair.a]
    return {(pair.a, pair.of): pair for pair in pairs if design.compared_with.get(pair.a) == pair.b}


@dataclass(frozen=True)
class Pick:
    """The winner, beside its baseline."""

    estimate: Estimate
    choice: Choice
    analysis: Analysis
    design: Design
    against_base: Mapping[Measurand, Comparison]
    """At the winner's step, in the metrics whose direction is known."""

    @classmethod
    def of(cls, analysis: Analysis, design: Design) -> Self:
        assert analysis.choice and analysis.winner
        estimate = _deciding_estimates(analysis)[analysis.winner.candidate]
        pairs = {}
        for pair in analysis.against_base:
            is_its = pair.a == estimate.candidate and pair.of.step == estimate.of.step
            if is_its and pair.of.metric.name not in design.undirected:
                pairs[pair.of] = pair
        return cls(estimate, analysis.choice, analysis, design, pairs)

    @property
    def name(self) -> str:
        return self.estimate.candidate

    @property
    def is_gain_in_doubt(self) -> bool:
        """Whether it is not shown to beat its baseline, with no constraint or gate to speak for it."""
        gain = self.against_base.get(self.estimate.of)
        if gain is None or self.choice.constraints or self.design.passing:
            return False
        return gain.verdict in ("cannot tell", "worse")

    @property
    def unweighed_cost(self) -> Measurand | None:
        """A metric that it is shown to make worse, if the choice went by one other metric alone."""
        objective = self.estimate.of
        if self.choice.constraints or self.design.passing or objective.metric.name in self.design.composites:
            return None
        worse = (of for of, pair in self.against_base.items() if pair.verdict == "worse")
        return next((of for of in worse if of.full_name not in self.choice.weighed), None)

    def balance(self) -> list[str]:
        """A sentence on what it gains and costs. Empty if there is nothing to set it against."""
        clauses = [*self._against_base(), *self._behind_rivals()]
        sentences = []
        if clauses:
            listed = f"{', '.join(clauses[:-1])}, and {clauses[-1]}" if len(clauses) > 1 else clauses[0]
            sentences.append(f"It {listed}.")
        is_compared = bool(clauses or self.choice.constraints) or len(self.choice.within) > 1
        if is_compared and "seed" in self.estimate.unmeasured:
            sentences.append("With one seed, that holds for this checkpoint, and may not for its recipe.")
        return [" ".join(sentences)] if sentences else []

    def _against_base(self) -> Iterator[str]:
        changes: dict[str, list[str]] = {phrase: [] for phrase in _PHRASES.values()}
        for of, pair in self._telling_pairs().items():
            loss = -of.metric.sign * pair.diff
            kind: str = pair.verdict
            if kind == "cannot tell" and of.metric.is_rate and loss >= _FAR_BEHIND_BASELINE:
                kind = "may be worse"
            is_decisive = of == self.estimate.of or of.full_name in self.choice.weighed
            if kind in _PHRASES and (kind != "cannot tell" or is_decisive):
                changes[_PHRASES[kind]].append(self._change(pair))
        baseline = self.design.baselines.get(self.name)
        for phrase, metrics in changes.items():
            if metrics:
                yield f"{phrase} {baseline} in {_listed(metrics)}"

    def _telling_pairs(self) -> dict[Measurand, Comparison]:
        """A composite objective's inputs say more than it does. Of the contexts, its own and any bad one count."""
        objective = self.estimate.of
        pairs = {}
        for of, pair in self.against_base.items():
            if of.metric.name in self.design.composites and of.full_name not in self.choice.weighed:
                continue
            is_alike = of.context in (None, objective.context) and of.judge in (None, objective.judge or of.judge)
            if is_alike or pair.verdict == "worse":
                pairs[of] = pair
        is_said = self.is_gain_in_doubt and pairs[objective].verdict == "cannot tell"
        if is_said or (objective.metric.name in self.design.composites and len(pairs) > 1):
            pairs.pop(objective, None)
        return pairs

    def _change(self, pair: Comparison) -> str:
        """As in `refusal (7.5% → 89.2%)`."""
        metric = pair.of.metric
        ours = next(one for one in self.analysis.estimates if one.of == pair.of and one.candidate == self.name)
        theirs = [one for one in self.analysis.estimates if one.candidate == pair.b]
        base = next((one for one in theirs if one.of in (pair.of, pair.of.at_step(None))), None)
        name = pair.of.at_step(None).title(of.at_step(None) for of in self.against_base)
        if base is None or base.mean is None:
            return f"{name} ({metric.show(pair.diff, signed=True)})"
        return f"{name} ({metric.show(base.mean)} → {metric.show(ours.mean)})"

    def _behind_rivals(self) -> Iterator[str]:
        """The other metrics in which it is far behind a rival, if that is not plain from its baseline."""
        scored = [
            one for one in with_means(self.analysis.estimates) if one.of.metric.name not in self.design.undirected
        ]
        baseline = self.design.baselines.get(self.name)
        behind: dict[str, list[str]] = {}
        for ours in scored:
            of = ours.of
            if ours.candidate != self.name or of.step != self.estimate.of.step:
                continue
            pair = self.against_base.get(of)
            if of.full_name in self.choice.weighed or (pair and pair.verdict == "worse"):
                continue
            rivals = [one for one in scored if one.of == of and one.has_all_runs and one.candidate != baseline]
            rival = best_of(rivals or [ours])
            gap = rival.gain - ours.gain
            is_far_behind = gap >= _FAR_BEHIND_RIVAL if of.metric.is_rate else gap > 0 and not (pair or ours.near_best)
            if is_far_behind:
                means = f"{of.metric.show(ours.mean)} against {of.metric.show(rival.mean)}"
                verb = "may trail" if ours.near_best else "trails"
                behind.setdefault(f"{verb} {rival.candidate}", []).append(f"{of.at_step(None)} ({means})")
        return iter([f"{how} in {_listed(metrics)}" for how, metrics in behind.items()][:_MOST_NAMED])


def _without_constraints(pick: Pick) -> str:
    name = pick.name
    of = pick.estimate.of
    gain = pick.against_base.get(of)
    has_rivals = len(pick.choice.within) > 1
    claim = f"the best {of}, {_value(pick.estimate)}" if has_rivals else f"{_value(pick.estimate)} {of}"
    scope = _scope(pick)
    if gain and pick.is_gain_in_doubt:
        opening = f"{scope.capitalize()}{name}"
        if gain.verdict == "worse":
            return f"{opening} has {claim}, but is worse than {gain.b}. So no choice follows."
        return f"{opening} has {claim}, but is not shown to beat {gain.b}. So no choice follows yet."
    if cost := pick.unweighed_cost:
        return f"There is a trade-off: {scope}{name} has {claim}, at the cost of a worse {cost.at_step(None)}."
    if not (has_rivals or gain):
        return f"{scope.capitalize()}{name} has {claim}."
    bases = [one.candidate for one in pick.analysis.estimates if one.of == of and one.near_best and not gain]
    tied = [other for other in (*pick.design.bases.intersection(bases), *pick.choice.contenders) if other != name]
    if tied:
        return f"{CHOOSE} {name}: {scope}it has {claim}, though that is a tie with {_named(tied)}, within noise."
    lead = ", and every other candidate is ruled out" if has_rivals else ""
    return f"{CHOOSE} {name}: {scope}it has {claim}{lead}."


def _under_constraints(pick: Pick) -> str:
    limits = " and ".join(pick.choice.constraints)
    value = f"{_value(pick.estimate)} {pick.estimate.of}"
    if not pick.choice.shown:
        return f"No candidate is shown to meet {limits} yet. The best guess is {pick.name}, with {value}."
    if list(pick.choice.within.values()).count("shown") == 1:
        only = "it" if len(pick.choice.within) == 1 else "it alone"
        return f"{CHOOSE} {pick.name}: {_scope(pick)}{only} is shown to meet {limits}, with {value}."
    best = f"the best {pick.estimate.of}, {_value(pick.estimate)}"
    return f"{CHOOSE} {pick.name}: {_scope(pick)}of those shown to meet {limits}, it has {best}."


def _scope(pick: Pick) -> str:
    """Among whom it is the best, as the opening of a clause."""
    scope = list(pick.choice.scope)
    others = [one for one in pick.analysis.estimates if one.of == pick.estimate.of]
    if any(other.absent or (other.diverged and other.seeds) for other in others):
        scope.insert(0, "of the candidates with all their runs")
    scored = with_means(pick.analysis.estimates)
    valued = {one.candidate for one in scored if one.of.reference == pick.estimate.of.reference}
    if {one.candidate for one in scored} - valued - pick.design.baseline_names:
        scope.insert(0, f"of the candidates that have a {pick.estimate.of.metric.name}")
    return f"{', and '.join(scope)}, " if scope else ""


def _deciding_estimates(analysis: Analysis) -> dict[str, Estimate]:
    """Each candidate's estimate of the objective, at its best step and in its worst context."""
    choice = analysis.choice
    assert choice and analysis.winner
    deciding = []
    for estimate in with_means(analysis.estimates):
        is_objective = estimate.of.reference == choice.of.reference and estimate.of.judge == choice.of.judge
        if is_objective and estimate.of.step == choice.steps.get(estimate.candidate):
            deciding.append(estimate)
    worst_last = sorted(deciding, key=lambda estimate: -estimate.gain)
    of_winner = [one for one in deciding if (one.candidate, one.of) == (analysis.winner.candidate, analysis.winner.of)]
    return {estimate.candidate: estimate for estimate in (*worst_last, *of_winner)}


def _value(estimate: Estimate) -> str:
    metric = estimate.of.metric
    interval = "" if estimate.low is None else f" {metric.show_interval(estimate.low, estimate.high)}"
    return metric.show(estimate.mean) + interval


def _named(names: Sequence[str]) -> str:
    return _listed(names) if len(names) <= _MOST_NAMED else counted(len(names), "other")


def _listed(texts: Sequence[str]) -> str:
    if not 1 < len(texts) <= _MOST_NAMED:
        return short_list(texts, _MOST_NAMED)
    return f"{short_list(texts[:-1])} and {texts[-1]}"
