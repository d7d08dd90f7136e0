"""The flow from a command line to results: config, plan, run."""

import platform
import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from sweeps.config import Sweep, load_sweep
from sweeps.config.grading import Auditing, Grading, load_judging, load_replaying
from sweeps.config.modules import make_importable
from sweeps.config.promotions import load_gating
from sweeps.core import Choices, InputError
from sweeps.grading import audit_judge, grade_replies
from sweeps.grading.replay import replay
from sweeps.observer import Observer
from sweeps.plan import Plan, build_plan, reasons_to_run
from sweeps.report import Document, Results, save_report
from sweeps.runner import Runner
from sweeps.runner.hardware import probe_hardware
from sweeps.stats import Question
from sweeps.store import Folder, Kind, Ledger, Run, Unit, count_kinds, reject
from sweeps.store.heartbeats import heartbeat, live_drivers
from sweeps.store.promotions import Promotion

_LIBRARIES = ("steady-sweeps", "torch", "transformers", "peft", "ray", "vllm", "hydra-core", "numpy", "pyarrow")


@dataclass(frozen=True)
class Outlook:
    """A checked plan, set against a results folder."""

    sweep: Sweep
    plan: Plan
    ledger: Ledger
    todo: list[Unit]
    reasons: dict[str, Counter[Kind]]


def plan(arguments: Sequence[str], observer: Observer) -> Outlook:
    """What `run` would do. Writes nothing."""
    sweep = _load(arguments, observer)
    folder = Folder(sweep.out)
    with Runner(sweep.cluster, folder, observer) as runner:
        return _look_ahead(sweep, folder, runner, observer, may_guess=True)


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
    folder = Folder(sweep.out)
    with Runner(sweep.cluster, folder, observer) as runner:
        outlook = _look_ahead(sweep, folder, runner, observer)
        if only and (others := Counter(unit.kind for unit in outlook.todo if unit.kind != only)):
            reason = next(reason for reason, kinds in outlook.reasons.items() if kinds.keys() - {only})
            raise InputError(f"this would also compute {count_kinds(others)} ({reason}). Use sweeps run for that.")
        observer.note(_summary(outlook))
        runner.admit(outlook.plan.graph, outlook.todo)
        current = Run.begin(
            folder, outlook.plan.record, outlook.sweep.to_config(), _environment(), outlook.plan.gated_items
        )
        for other in live_drivers(folder):
            observer.warning(
                f"another run is at work in this folder ({other}). Both are safe, but may do the same work."
            )
        with heartbeat(folder):
            runner.ensure(outlook.plan.graph, current.add_failure)
            results = Results(current)
            if results.damaged:
                for attempt, problem in results.damaged.items():
                    observer.warning(f"{problem} It will be computed again.")
                    reject(folder, attempt, problem)
                runner.ensure(outlook.plan.graph, current.add_failure)
                results = Results(current)
    return results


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


def _look_ahead(
    sweep: Sweep, folder: Folder, runner: Runner, observer: Observer, *, may_guess: bool = False
) -> Outlook:
    last_run = Run.latest(folder)
    before = last_run.record if last_run else None
    choices = Choices(before.choices if before else {}, runner.hardware)
    sweep = sweep.resolve(choices)
    planned = build_plan(sweep, choices.made, may_guess=may_guess)
    ledger = Ledger(folder, planned.record.units)
    todo = [unit for unit in planned.record.units if unit.key not in ledger.done]
    for warning in planned.guesses + planned.graph.check({unit.key for unit in todo}, may_skip=may_guess):
        observer.warning(warning)
    runner.check_memory(planned.graph, todo)
    return Outlook(sweep, planned, ledger, todo, reasons_to_run(planned.record, before, ledger))


def _summary(outlook: Outlook) -> str:
    total = len(outlook.plan.record.units)
    if not outlook.todo:
        return f"All {total:,} units are done: nothing to compute."
    kinds = count_kinds(Counter(unit.kind for unit in outlook.todo))
    return f"{len(outlook.todo):,} of {total:,} units to compute ({kinds})."


def _environment() -> dict[str, Any]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    describe = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
    try:
        commit = subprocess.run(describe, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        commit = None
    return {"git_commit": commit, "versions": versions}
