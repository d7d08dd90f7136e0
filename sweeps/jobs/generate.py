"""The job that generates replies to one block of items."""

import random
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self, cast

from sweeps.core import (
    Decoding,
    InputError,
    InteractiveSuite,
    Item,
    Model,
    Policy,
    Reply,
    Request,
    UnitError,
    derive_seed,
    digest,
    with_system_prompt,
)
from sweeps.jobs import outputs
from sweeps.jobs.context import JobContext, Service, Weights
from sweeps.jobs.job import Needs
from sweeps.jobs.metering import UsageMeter
from sweeps.jobs.reuse import ReadRows, Reuse, StoredRow
from sweeps.primitives.secrets import redacted_message
from sweeps.store import Attempt
from sweeps.store.layout import REPLIES, TOKEN_LIMIT

StoredReplies = dict[str, tuple[Attempt, StoredRow]]
"""By item, a stored reply and the attempt that holds it."""


@dataclass(frozen=True)
class Generate:
    kind: ClassVar[str] = "generate"

    service: Service
    model: Model
    weights: Weights
    decoding: Decoding
    items: Sequence[Item]
    stream: int
    """The generation's random seed. It is the same for all its blocks, and for every token limit."""
    suite: InteractiveSuite | None = None
    """The suite, if it asks the model itself."""
    reuse: Reuse = field(default_factory=Reuse)

    @property
    def needs(self) -> Needs:
        if self.reuse.is_whole:
            return Needs("driver", reads_inputs=False)
        model = self.service.local_model
        decoding = self.decoding if model else self._decoding_of(self.items[0])  # only a server is tried in advance
        return Needs(
            "engine",
            service=self.service,
            weights=self.weights,
            model=model,
            decodings=(decoding,),
            stack_key=self._stack_key,
            requests=len(self.items),
        )

    @property
    def _stack_key(self) -> Hashable | None:
        """Greedy generations stay apart, since in one batch they would hide the noise of batching."""
        engine = self.service.engine
        if self.suite or self.service.deterministic or not (engine and engine.joins_blocks):
            return None
        return self.weights, self.decoding, self.stream if self.decoding.temperature == 0 else None

    def run(self, context: JobContext) -> list[str]:
        stored = self.stored_replies(context.stored_rows, context.inputs_digest)
        return self._store(stored, self._generate(self._lacking(stored), context), context)

    @classmethod
    def run_stack(cls, members: Sequence[tuple[Self, JobContext]]) -> list[list[str] | UnitError]:
        """All members' requests go into one call. If that fails, each tries alone, and so fails only itself."""
        stored = [job.stored_replies(context.stored_rows, context.inputs_digest) for job, context in members]
        lacking = [job._lacking(rows) for (job, _), rows in zip(members, stored, strict=True)]
        first, first_context = members[0]
        try:
            calls = []
            for (job, context), items in zip(members, lacking, strict=True):
                if items:
                    job.reuse.check_can_compute()
                calls.append((cast(UsageMeter, context.engine), [job._request(item) for item in items]))
            adapter = first_context.checkpoint(first.model, first.weights).adapter
            replies = UsageMeter.generate_together(calls, first.decoding, adapter)
        except (InputError, UnitError):
            return [_or_error(partial(job.run, context)) for job, context in members]
        outcomes = []
        for (job, context), rows, items, own_replies in zip(members, stored, lacking, replies, strict=True):
            outcomes.append(_or_error(partial(job._store, rows, _by_item(items, own_replies), context)))
        return outcomes

    def _lacking(self, stored: Container[str]) -> list[Item]:
        return [item for item in shuffled(self.items, self.stream) if item.id not in stored]

    def _store(self, stored: StoredReplies, replies: dict[str, Reply], context: JobContext) -> list[str]:
        """Write the new replies and the stored ones as this unit's."""
        items = shuffled(self.items, self.stream)
        if self._was_drawn_anew(replies, context):
            # To keep the short draws and repeat only the long ones would favour short replies.
            shorter = [item for item in items if item.id in stored and self._has_lower_limit(item, stored[item.id][1])]
            replies |= self._generate(shorter, context)
        if len(replies) == len(items) > 1 and all(reply.finish_reason == "failed" for reply in replies.values()):
            raise UnitError(f"every request failed: {replies[items[0].id].missing}.")

        requests = {item.id: self._request(item) for item in items}
        for item_id in stored.keys() - replies.keys():
            attempt, row = stored[item_id]
            context.copied[attempt] += 1
            replies[item_id] = outputs.reply_of(row)
        in_order = [replies[item.id] for item in items]
        context.missing.update(reply.missing for reply in in_order if reply.missing)
        limits = [self._decoding_of(item).max_new_tokens for item in items]
        outputs.write_replies(items, list(requests.values()), limits, in_order, context.outputs)
        return []

    def stored_replies(self, read: ReadRows, inputs_digest: str) -> StoredReplies:
        """The replies that these very weights have already given to these requests, by item.

        A reply that ended within a lower token limit is the one that this limit would give.
        """
        ended_sooner = self._find(read, inputs_digest, self._ended_within_lower_limit)
        of_same_unit = self.reuse.rows_of_same_unit(read, REPLIES, (item.id for item in self.items))
        return of_same_unit | ended_sooner | self._find(read, inputs_digest, self._has_same_limit)

    def _generate(self, items: Sequence[Item], context: JobContext) -> dict[str, Reply]:
        if not items:
            return {}
        self.reuse.check_can_compute()
        assert context.engine is not None
        checkpoint = context.checkpoint(self.model, self.weights)
        requests = [self._request(item) for item in items]
        if self.suite:
            policy = Policy(context.engine, checkpoint.model, checkpoint.adapter)
            replies = self.suite.respond(items, [request.seed for request in requests], self.decoding, policy)
        else:
            replies = context.engine.generate(requests, self.decoding, checkpoint.adapter)
        return _by_item(items, replies)

    def _was_drawn_anew(self, replies: Mapping[str, Reply], context: JobContext) -> bool:
        """Whether a server ignored a seed: a sampled reply that a lower limit cut off is now another, shorter one."""
        if self.service.local_model:
            return False

        def is_drawn_anew(item: Item, row: StoredRow) -> bool:
            reply = replies.get(item.id)
            if reply is None or reply.finish_reason != "stop" or self._decoding_of(item).temperature == 0:
                return False
            was_cut_off = row["finish_reason"] == "length" and self._has_lower_limit(item, row)
            return was_cut_off and reply.new_tokens < row["new_tokens"] and not reply.text.startswith(row["response"])

        return bool(self._find(context.stored_rows, context.inputs_digest, is_drawn_anew))

    def _find(self, read: ReadRows, inputs_digest: str, accepts: Callable[[Item, StoredRow], bool]) -> StoredReplies:
        """By item, a stored row of these weights and this request that `accepts` holds for."""
        attempts = tuple(attempt for attempt in self.reuse.attempts if attempt.inputs == inputs_digest)
        if not attempts:
            return {}
        items = {item.id: item for item in self.items}
        wanted: dict[Hashable, str] = {}
        for item in self.items:
            request = self._request(item)
            wanted[request.seed, request.prefill, outputs.tools_digest(request)] = item.id

        def identity(row: StoredRow) -> Hashable:
            asked = row["sampling_seed"], row["prefill"], row.get("tools_digest")
            return asked if asked in wanted and accepts(items[wanted[asked]], row) else None

        return replace(self.reuse, attempts=attempts).find(read, REPLIES, wanted, identity)

    def _ended_within_lower_limit(self, item: Item, row: StoredRow) -> bool:
        if self.suite and self.suite.payload_at_any_limit(item) is None:
            return False  # its ending may be that of only one of several requests
        fits = row["new_tokens"] <= self._decoding_of(item).max_new_tokens
        return row["finish_reason"] in ("stop", "filtered") and fits and self._has_lower_limit(item, row)

    def _has_lower_limit(self, item: Item, row: StoredRow) -> bool:
        return bool(row[TOKEN_LIMIT] < self._decoding_of(item).max_new_tokens)

    def _has_same_limit(self, item: Item, row: StoredRow) -> bool:
        return bool(row[TOKEN_LIMIT] == self._decoding_of(item).max_new_tokens)

    def _decoding_of(self, item: Item) -> Decoding:
        return self.suite.decoding_of(item, self.decoding) if self.suite else self.decoding

    def _request(self, item: Item) -> Request:
        payload = self.suite.payload_at_any_limit(item) if self.suite else None
        if payload is None:
            payload = item.payload
        seed = derive_seed(self.stream, item.id, digest(item.messages), *filter(None, [payload]))
        return Request(with_system_prompt(item.messages, self.model), seed, item.prefill, item.tools)


def _by_item(items: Sequence[Item], replies: Sequence[Reply]) -> dict[str, Reply]:
    by_item = {}
    for item, reply in zip(items, replies, strict=True):
        by_item[item.id] = replace(reply, missing=redacted_message(reply.missing)) if reply.missing else reply
    return by_item


def _or_error(work: Callable[[], list[str]]) -> list[str] | UnitError:
    try:
        return work()
    except UnitError as error:
        return error
    except InputError as error:
        return UnitError(str(error))


def shuffled(items: Sequence[Item], seed: int) -> list[Item]:
    """The items in a new order for each repeat, so that the noise of batching is part of what repeats measure."""
    return random.Random(derive_seed(seed, "order")).sample(items, len(items))
