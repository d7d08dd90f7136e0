"""A judge, started here, and its passes over a list of replies."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace

from sweeps.config.grading import Judging
from sweeps.core import Choices, Item, Judge, Reply, Verdict, Workload, derive_seed
from sweeps.core.contracts.engine import health_check
from sweeps.jobs.grader import Grader
from sweeps.jobs.metering import UsageMeter
from sweeps.observer import Observer
from sweeps.runner.devices import probe_hardware
from sweeps.store.audits import JudgeRecord
from sweeps.user_code.kept_edits import KeptEdits
from sweeps.user_code.plug_ins import PlugInFinder

_BATCH = 256


@dataclass(frozen=True)
class Judged:
    passes: list[list[Verdict]]
    usage: dict[str, float]


def choices_here() -> Choices:
    """The `auto` choices for this machine, which no results folder has pinned."""
    return Choices({}, lambda: probe_hardware(use_gpu=True))


def judge_record(judge: Judge) -> JudgeRecord:
    """The judge as its code and files are now, with its audit if it has one."""
    return JudgeRecord.of(judge.name, judge, KeptEdits().identity_of(PlugInFinder().plug_ins_in(judge)))


def judge_here(
    grader: Grader, items: Sequence[Item], replies: Sequence[Reply], settings: Judging, observer: Observer
) -> Judged:
    """Grade replies in this process. Items may repeat, so each reply gets a random stream of its own."""
    judge = grader.judge
    pass_count = settings.repeats.judge_passes if judge and (judge.sampled or judge.served_by) else 1
    if judge and pass_count < settings.repeats.judge_passes:
        observer.note(f"The {judge.name} judge is deterministic, so it needs 1 judge pass.")
    distinct = [replace(item, id=f"{place} {item.id}") for place, item in enumerate(items)]
    present = [place for place, reply in enumerate(replies) if not reply.missing]
    passes = [[Verdict()] * len(items) for _ in range(pass_count)]
    with _running_engine_of(judge) as meter:
        for number, verdicts in enumerate(passes):
            seed = derive_seed(settings.seed, "judge", number)
            for start in range(0, len(present), _BATCH):
                places = present[start : start + _BATCH]
                batch_items = [distinct[place] for place in places]
                batch_replies = [replies[place] for place in places]
                batch_verdicts = grader.verdicts(batch_items, batch_replies, seed, meter)
                for place, verdict in zip(places, batch_verdicts, strict=True):
                    verdicts[place] = verdict
                if meter:
                    done = start + len(places)
                    observer.note(f"Judge pass {number + 1} of {pass_count}: {done:,} of {len(present):,} replies.")
    usage = meter.usage(judge.served_by[0]) if meter and judge and judge.served_by else {}
    return Judged(passes, usage)


def _running_engine_of(judge: Judge | None) -> AbstractContextManager[UsageMeter | None]:
    """Checks the judge, and starts its engine if it has one."""
    if judge:
        judge.check()
    if not (judge and judge.served_by):
        return nullcontext()
    engine, model = judge.served_by
    engine.check(Workload(), [])
    health_check(engine, model, judge.decodings)
    return closing(UsageMeter(engine.start(model, Workload())))
