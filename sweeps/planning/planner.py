"""Builds and checks a plan, and finds which of its units a results folder still lacks."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from sweeps.config import Candidate, Sweep
from sweeps.core import Choices, Hardware, InputError, Recipe
from sweeps.observer import Observer
from sweeps.planning.cost.forecast import forecast_of
from sweeps.planning.cost.timings import Timings
from sweeps.planning.respelling import with_earlier_group_names
from sweeps.planning.units.candidates import Plan, build_plan
from sweeps.planning.units.memory import too_large
from sweeps.planning.user_code import UserCode
from sweeps.planning.work.finder import Work, WorkFinder
from sweeps.planning.work.reasons import reasons_to_run
from sweeps.store import Folder, History, Ledger, RunRecord, Selection, Unit, count_kinds


@dataclass(frozen=True)
class PlanStatus:
    """A checked plan, with its units that are still to compute and the reasons why."""

    sweep: Sweep
    plan: Plan
    work: Work
    reasons: dict[str, Counter[str]]
    """For each reason, how many units of each kind it causes."""
    timings: Timings

    @property
    def ledger(self) -> Ledger:
        return self.work.ledger

    @property
    def todo(self) -> list[Unit]:
        """The units to compute, without those that are only copied together."""
        return [unit for unit in self.work.todo if unit.key not in self.work.copies]

    @property
    def estimate(self) -> dict[str, Any]:
        """What the units to compute will take, as JSON."""
        return forecast_of(self.plan.graph, self.todo, self.timings)

    @property
    def summary(self) -> str:
        record, total = self.plan.record, len(self.plan.graph.units)
        title = f"{record.round}: " if record.round else "Confirming the winner: " if record.selection else ""
        if not self.todo:
            return f"All {len(record.units):,} units are done: nothing to compute."
        kinds = count_kinds(Counter(unit.kind for unit in self.todo))
        return f"{title}{len(self.todo):,} of {total:,} units to compute ({kinds})."


class Planner:
    """Makes the plans of one sweep: one for a grid, and one for each round of a search. It writes nothing."""

    def __init__(
        self, sweep: Sweep, folder: Folder, hardware: Callable[[], Hardware], observer: Observer, *, may_guess: bool
    ) -> None:
        self._sweep, self._folder, self._hardware, self._may_guess = sweep, folder, hardware, may_guess
        self._warn_once = cache(observer.warning)
        self.history = History(folder, self._warn_once)
        self._user_code, self._work_finder = UserCode(self.history), WorkFinder(sweep, folder, self.history)
        self.timings = Timings.known(self.history, sweep.cluster)
        last = self.history.last_record
        self._choices = Choices(last.choices if last else {}, hardware)
        if last and self.history.is_released:
            settings = (pair for keyed in last.settings.values() for pair in keyed.items())
            self._choices.released_revisions = {value for name, value in settings if name.endswith("model.revision")}
        self._keep_first_judge()

    def validate(self, candidates: Sequence[Candidate]) -> RunRecord:
        """The record that a run of these candidates would have. Raises InputError if they could not run."""
        _, plan = self._build(replace(self._sweep, candidates=list(candidates)))
        done = Ledger(self._folder, plan.record.units).done
        self._check(plan, [unit for unit in plan.record.units if unit.key not in done])
        return plan.record

    def plan(
        self, candidates: Sequence[Candidate], round_name: str | None = None, selection: Selection | None = None
    ) -> PlanStatus:
        """The plan of these candidates. A search names each round, and gives its last round the `selection`."""
        gates = {} if round_name else self._sweep.gates
        sweep, plan = self._build(replace(self._sweep, candidates=list(candidates), gates=gates))
        record = replace(plan.record, round=round_name, selection=selection)
        plan = replace(plan, record=replace(record, compared_at=self.history.compared_at(record)))
        work = self.find_work(plan)
        self._check(plan, [unit for unit in work.todo if unit.key not in work.copies])
        return PlanStatus(sweep, plan, work, reasons_to_run(plan, self.history, work), self.timings)

    def find_work(self, plan: Plan) -> Work:
        """What the folder lacks of a plan now."""
        work = self._work_finder.find(plan)
        for damage in work.damage:
            self._warn_once(f"{damage} It will be computed again.")
        return work

    def _keep_first_judge(self) -> None:
        """Under `judge=auto`, a folder that began with the offline judge, as the default once was, goes on with it."""
        setups = [candidate.setup for candidate in self._sweep.candidates]
        judges = [judge for setup in setups for judge in setup.all_judges.values()]
        judges += [setup.data.judge for setup in setups if isinstance(setup.data, Recipe) and setup.data.judge]
        if "judge" in self._choices.made or not any(judge.name == "auto" for judge in judges):
            return
        settings = [keyed for record in self.history.records() for keyed in record.settings.values()]
        used = {str(keyed.get("judge._target_")).rpartition(".")[2] for keyed in settings}
        if "OfflineJudge" in used and "EncoderJudge" not in used:
            self._choices.made["judge"] = "offline"

    def _build(self, sweep: Sweep) -> tuple[Sweep, Plan]:
        """The resolved sweep and its plan, with data groups under their earlier names if that saves training."""

        def build(sweep: Sweep) -> tuple[Sweep, Plan]:
            return sweep, build_plan(
                sweep, self._choices.made, self.history, self._user_code, may_guess=self._may_guess
            )

        def trained(built: tuple[Sweep, Plan]) -> int:
            return sum(attempt.is_training for attempt in Ledger(self._folder, built[1].record.units).done.values())

        sweep = sweep.resolve(self._choices)
        respelled = with_earlier_group_names(sweep, self.history)
        return max(build(sweep), build(respelled), key=trained) if respelled else build(sweep)

    def _check(self, plan: Plan, todo: Sequence[Unit]) -> None:
        notes = plan.graph.check({unit.key for unit in todo}, may_skip=self._may_guess)
        for warning in plan.guesses + plan.warnings + notes:
            self._warn_once(warning)
        plan.graph.estimate((unit.key for unit in todo), self._hardware)
        problems = list(too_large(plan.graph, todo, self._hardware))
        if self._may_guess:  # a plan is often made on a laptop, for a cluster
            for problem in problems:
                self._warn_once(f"a run here would be refused: {problem}")
        elif problems and (self._hardware().gpu or not self._sweep.cluster.autoscaling):
            raise InputError(" Also, ".join(problems))
