"""The flow from a command line to results: config, plan, run."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from sweeps.config import Candidate, Sweep, load_sweep
from sweeps.config.grading import Auditing, Grading, load_judging, load_replaying
from sweeps.config.modules import make_importable
from sweeps.config.promotions import load_gating
from sweeps.core import Choices, InputError, UnitError
from sweeps.grading import audit_judge, grade_replies
from sweeps.grading.replay import replay
from sweeps.observer import Observer
from sweeps.planner import Outlook, Planner
from sweeps.report import Document, Results, save_report
from sweeps.runner import Runner
from sweeps.runner.hardware import probe_hardware
from sweeps.search import select
from sweeps.stats import Question
from sweeps.store import Folder, Kind, Run, count_kinds, reject
from sweeps.store.environment import environment
from sweeps.store.heartbeats import heartbeat, live_drivers
from sweeps.store.promotions import Promotion


class _UnfinishedError(Exception):
    """What a search does next depends on this round."""

    def __init__(self, outlook: Outlook) -> None:
        self.outlook = outlook


def plan(arguments: Sequence[str], observer: Observer) -> Outlook:
    """What `run` would do; for a search, in its next round. Writes nothing."""
    sweep = _load(arguments, observer)
    folder = Folder(sweep.out)
    with Runner(sweep.cluster, folder, observer) as runner:
        planner = Planner(sweep, folder, runner, observer, may_guess=True)

        def read(outlook: Outlook, before: Callable[[], None]) -> Results:
            if outlook.todo or planner.last_run is None:
                raise _UnfinishedError(outlook)
            return Results(planner.last_run, outlook.plan.record)

        try:
            return _last_round(sweep, folder, planner, read)
        except _UnfinishedError as stop:
            return stop.outlook


def regrade(location: str, overrides: Sequence[str], observer: Observer) -> Results:
    """Run a folder's last command again with these overrides, provided that there is only judging to do."""
    arguments = Results.open(location).record.arguments
    if any(text.startswith("judge=") for text in overrides):  # the settings of the old judge go with it
        arguments = [text for text in arguments if not text.lstrip("+~").startswith(("judge=", "judge."))]
    return run([*arguments, *overrides, f"out={location}"], observer, only="judge")


def run(arguments: Sequence[str], observer: Observer, *, only: Kind | None = None) -> Results:
    """Compute what is missing. If it raises InputError, the results folder is as it was."""
    return _run(_load(arguments, observer), observer, only)


def gate_again(location: str, arguments: Sequence[str], observer: Observer) -> Results:
    """Evaluate a checkpoint as a promotion record says."""
    _find_user_modules(observer)
    record = Promotion.read(location)
    outline = {"contexts": record.contexts, "gates": record.gates}
    gated = {check["suite"] for result in record.results for check in result["checks"]}
    results = _run(load_gating(record.evaluation, outline, gated, record.items, arguments), observer)
    save_report(results)
    return results


def _run(sweep: Sweep, observer: Observer, only: Kind | None = None) -> Results:
    folder, current = Folder(sweep.out), None
    with Runner(sweep.cluster, folder, observer) as runner, ExitStack() as while_running:
        planner = Planner(sweep, folder, runner, observer, may_guess=False)

        def compute(outlook: Outlook, before: Callable[[], None] = lambda: None) -> Results:
            nonlocal current
            planned, whole = outlook.plan, planner.with_earlier_rounds(outlook.plan.record)
            if whole.round and not outlook.todo and (earlier := current or planner.last_run):
                results = Results(earlier, planned.record)
                if not results.damaged:
                    return results
            _refuse_other_kinds(outlook, only)
            observer.note(outlook.summary)
            runner.admit(planned.graph, outlook.todo)
            if current:
                current = current.revised(whole, outlook.sweep.to_config(), planned.gated_items)
            else:
                current = Run.begin(folder, whole, outlook.sweep.to_config(), environment(), planned.gated_items)
                for other in live_drivers(folder):
                    observer.warning(
                        f"another run is at work in this folder ({other}). Both are safe, but may do the same work."
                    )
                while_running.enter_context(heartbeat(folder))
            before()
            return _ensure(outlook, current, runner, observer)

        return compute(_last_round(sweep, folder, planner, compute))


def _last_round(
    sweep: Sweep, folder: Folder, planner: Planner, compute: Callable[[Outlook, Callable[[], None]], Results]
) -> Outlook:
    """The units of the table. A grid has no other round."""
    if not sweep.selects:
        return planner.look_ahead(sweep.candidates)

    def compute_round(name: str, candidates: Sequence[Candidate], before: Callable[[], None]) -> Results:
        return compute(planner.look_ahead(candidates, round_name=name), before)

    confirming, selection = select(sweep, folder, planner.rehearse, compute_round)
    if not selection.winner:
        raise UnitError(" ".join(["no candidate has a score to be chosen by.", *selection.gaps[:3]]))
    return planner.look_ahead(confirming, selection=selection)


def _ensure(outlook: Outlook, run: Run, runner: Runner, observer: Observer) -> Results:
    """Compute the units that are missing, and then those that turn out to be damaged."""
    record = outlook.plan.record if outlook.plan.record.round else None
    runner.ensure(outlook.plan.graph, run.add_failure)
    if not (results := Results(run, record)).damaged:
        return results
    for attempt, problem in results.damaged.items():
        observer.warning(f"{problem} It will be computed again.")
        reject(run.folder, attempt, problem)
    runner.ensure(outlook.plan.graph, run.add_failure)
    return Results(run, record)


def _refuse_other_kinds(outlook: Outlook, only: Kind | None) -> None:
    if only and (others := Counter(unit.kind for unit in outlook.todo if unit.kind != only)):
        reason = next(reason for reason, kinds in outlook.reasons.items() if kinds.keys() - {only})
        raise InputError(f"this would also compute {count_kinds(others)} ({reason}). Use sweeps run for that.")


def grade(arguments: Sequence[str], question: Question, observer: Observer) -> Document:
    _find_user_modules(observer)
    settings, suite = load_judging(Grading, arguments)
    return grade_replies(settings.resolve(_choices_here()), suite, question, observer)


def audit(arguments: Sequence[str], observer: Observer) -> Document:
    _find_user_modules(observer)
    return audit_judge(load_judging(Auditing, arguments)[0].resolve(_choices_here()), observer)


def replay_samples(arguments: Sequence[str], observer: Observer) -> Document:
    _find_user_modules(observer)
    return replay(load_replaying(arguments).resolve(_choices_here()), observer)


def _choices_here() -> Choices:
    return Choices({}, lambda: probe_hardware(use_gpu=True))


def _find_user_modules(observer: Observer) -> None:
    for warning in make_importable(Path.cwd()):
        observer.warning(warning)


def _load(arguments: Sequence[str], observer: Observer) -> Sweep:
    _find_user_modules(observer)
    return load_sweep(arguments)
