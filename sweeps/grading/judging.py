"""A judge, started here, and its passes over a list of replies."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from sweeps.config.grading import Judging
from sweeps.core import Item, Judge, Reply, Verdict, Workload, derive_seed
from sweeps.core.contracts.engine import health_check
from sweeps.jobs.grader import Grader
from sweeps.jobs.usage import UsageMeter
from sweeps.observer import Observer
from sweeps.store.audits import JudgeRecord
from sweeps.user_code import KeptEdits, plug_ins_in

_BATCH = 256


@dataclass(frozen=True)
class Judged:
    passes: list[list[Verdict]]
    usage: dict[str, float]


def judge_record(judge: Judge) -> JudgeRecord:
    """The judge as its code and files are now, with its audit if it has one."""
    return JudgeRecord.of(judge.name, judge, list(map(KeptEdits().digest_of, plug_ins_in(judge))))


def judge_here(
    grader: Grader, items: Sequence[Item], replies: Sequence[Reply], settings: Judging, observer: Observer
) -> Judged:
    """Grade replies in this process. Items may repeat, so each reply gets a random stream of its own."""
    judge, meter = grader.judge, None
    count = settings.repeats.judge_passes if judge and (judge.sampled or judge.served_by) else 1
    if judge and count < settings.repeats.judge_passes:
        observer.note(f"The {judge.name} judge is deterministic, so it needs 1 judge pass.")
    with ExitStack() as stack:
        if judge:
            judge.check()
        if judge and judge.served_by:
            engine, model = judge.served_by
            engine.check(Workload(), [])
            health_check(engine, model, judge.decodings)
            meter = stack.enter_context(closing(UsageMeter(engine.start(model, Workload()))))
        distinct = [replace(item, id=f"{place} {item.id}") for place, item in enumerate(items)]
        passes = [[Verdict()] * len(items) for _ in range(count)]
        present = [place for place, reply in enumerate(replies) if not reply.missing]
        for number, verdicts in enumerate(passes):
            seed = derive_seed(settings.seed, "judge", number)
            for start in range(0, len(present), _BATCH):
                batch = present[start : start + _BATCH]
                given = grader.verdicts([distinct[at] for at in batch], [replies[at] for at in batch], seed, meter)
                for place, verdict in zip(batch, given, strict=True):
                    verdicts[place] = verdict
                if meter:
                    done = start + len(batch)
                    observer.note(f"Judge pass {number + 1} of {count}: {done:,} of {len(present):,} replies.")
    return Judged(passes, meter.usage(judge.served_by[0]) if meter and judge and judge.served_by else {})
