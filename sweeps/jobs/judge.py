"""The job that grades one block of replies."""

from collections.abc import Container, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import ClassVar

from sweeps.core import Item, Reply, Verdict
from sweeps.jobs import outputs
from sweeps.jobs.context import JobContext, Service
from sweeps.jobs.generate import shuffled
from sweeps.jobs.grader import Grader
from sweeps.jobs.job import Needs
from sweeps.jobs.reuse import ReadRows, Reuse
from sweeps.primitives.hashing import keyed_fields, short_digest
from sweeps.primitives.records import CUT_OFF
from sweeps.store import Attempt
from sweeps.store.layout import VERDICTS

_UNREADABLE = Verdict(reason="the reply is not in a language that the judge reads")


@dataclass(frozen=True)
class Grade:
    """One judge pass over one block. It stores scores too, so that reports need no suite's code."""

    kind: ClassVar[str] = "judge"

    service: Service
    grader: Grader
    items: Sequence[Item]
    seed: int
    """The block's own random seed."""
    stream: int
    """The judge pass's random seed, which all its blocks share."""
    judge_code: str = ""
    """The digest of the user's code in the judge."""
    reuse: Reuse = field(default_factory=Reuse)

    @property
    def needs(self) -> Needs:
        if self.reuse.is_whole:
            return Needs("driver")
        decodings = tuple(self.grader.judge.decodings) if self.grader.judge else ()
        return Needs("judge", service=self.service, model=self.service.local_model, decodings=decodings)

    def run(self, context: JobContext) -> list[str]:
        if "baseline" not in context.inputs:
            return self._grade(context)
        return self.against(outputs.read_replies(context.inputs["baseline"]))._grade(context)

    def against(self, baseline: Mapping[str, Reply]) -> "Grade":
        """The job with the baseline's reply in each item."""
        return replace(self, items=[replace(item, baseline=baseline[item.id]) for item in self.items])

    def _grade(self, context: JobContext) -> list[str]:
        grader = self.grader
        replies = outputs.read_replies(context.inputs["replies"])
        items = shuffled(self.items, self.seed)
        verdicts = dict.fromkeys((item.id for item in items), Verdict())
        if grader.judge:
            verdicts |= self._verdicts(items, replies, context)
            context.missing.update(verdict.reason for verdict in verdicts.values() if verdict.reason)
            outputs.write_verdicts(verdicts, self._graded(replies), grader.judge.gives(grader.rubric), context.outputs)
        if grader.suite:
            rows = grader.scores(items, [replies[item] for item in verdicts], list(verdicts.values()), context.missing)
            outputs.write_scores(list(chain.from_iterable(rows)), context.outputs)
            context.unparsed.extend(item.id for item in items if grader.is_unparsed(item, replies[item.id]))
        return []

    def _verdicts(self, items: Sequence[Item], replies: Mapping[str, Reply], context: JobContext) -> dict[str, Verdict]:
        """The stored verdicts, those that are missing for a known reason, and the judge's on the rest."""
        stored = self.stored_verdicts(context.stored_rows, replies)
        context.copied.update(attempt for attempt, _ in stored.values())
        verdicts = {item: verdict for item, (_, verdict) in stored.items()}
        verdicts |= dict.fromkeys(self._unreadable(replies), _UNREADABLE)
        verdicts |= dict.fromkeys(self._too_short(replies), Verdict(reason=CUT_OFF))
        if new := self.unjudged(items, replies, stored):
            self.reuse.check_can_compute()
            asked = [replies[item.id] for item in new]
            judged = self.grader.verdicts(new, asked, self._judge_seed, context.engine, len(items))
            verdicts |= zip((item.id for item in new), judged, strict=True)
        return verdicts

    def stored_verdicts(self, read: ReadRows, replies: Mapping[str, Reply]) -> dict[str, tuple[Attempt, Verdict]]:
        """The verdicts that this judge has already given on these very replies, by item."""
        if not (self.grader.judge and (self.reuse.attempts or self.reuse.of_same_unit)):
            return {}
        wanted: dict[Hashable, str] = {graded: item for item, graded in self._graded(replies).items()}
        rows = self.reuse.rows_of_same_unit(read, VERDICTS, replies)
        rows |= self.reuse.find(read, VERDICTS, wanted, lambda row: row.get(outputs.GRADED))
        too_short = self._too_short(replies)
        verdicts = {}
        for item, (attempt, row) in rows.items():
            if item not in too_short and row["reason"] != CUT_OFF:
                verdicts[item] = attempt, outputs.verdict_of(row)
        return verdicts

    def unjudged(self, items: Sequence[Item], replies: Mapping[str, Reply], stored: Container[str]) -> list[Item]:
        """The items that the judge has to be asked about. Not those that are missing, too short or unreadable."""
        if self.grader.judge is None:
            return []
        passed_over = self._too_short(replies) | self._unreadable(replies)
        return [item for item in items if not (item.id in stored or item.id in passed_over or replies[item.id].missing)]

    def _unreadable(self, replies: Mapping[str, Reply]) -> set[str]:
        """The items whose answers the judge cannot read."""
        ids = set()
        for item in self.items:
            with suppress(Exception):  # the item's verdict will be missing, with this as its reason
                answer = self.grader.as_graded(item, replies[item.id]).answer
                if answer and self.grader.judge and not self.grader.judge.can_read(answer):
                    ids.add(item.id)
        return ids

    def _too_short(self, replies: Mapping[str, Reply]) -> set[str]:
        """The items whose replies were cut off before the judge had all that it reads."""
        ids = set()
        for item in self.items:
            with suppress(Exception):  # the item's verdict will be missing, with this as its reason
                if self.grader.is_too_short_to_judge(item, replies[item.id]):
                    ids.add(item.id)
        return ids

    @property
    def _judge_seed(self) -> int:
        judge = self.grader.judge
        return self.seed if judge and judge.sampled and not judge.seeds_each_item else self.stream

    def _graded(self, replies: Mapping[str, Reply]) -> dict[str, str]:
        """For each item, a digest of all that decides its verdict."""
        digests = {}
        for item in self.items:
            reply = replies[item.id]
            with suppress(Exception):  # the item's verdict will be missing, with this as its reason
                reply = self.grader.as_graded(item, reply)
            seen = keyed_fields(item)
            if not self.judge_code:  # no built-in judge looks at factors, so its verdicts outlast a change of them
                seen["factors"] = None
            if item.baseline:
                seen["baseline"] = [item.baseline.text, item.baseline.missing]
            said = [reply.text, reply.finish_reason, reply.prompt_tokens, reply.new_tokens]
            if reply.details:
                said.append(reply.details)
            digests[item.id] = short_digest([self._judge_seed, self.judge_code, seen, said])
        return digests
