"""What a parent can ask of a task: to describe itself, to solve samples, and to score them."""

import asyncio
import json
import tempfile
from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import inspect_ai
from inspect_ai._eval.score import _run_score_task
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.log import EvalLog, EvalSample, read_eval_log
from inspect_ai.model import get_model
from inspect_ai.solver import Generate, Solver, TaskState, solver

from evaluators.suites.inspect.child.provider import (
    GRADER,
    MOST_IN_FLIGHT,
    POLICY,
    Exchange,
    scored_sample,
    serving,
    their_output,
)
from evaluators.suites.inspect.child.scores import as_number, describe_scores, named_values
from evaluators.suites.inspect.child.task import LoadedTask, messages_of
from evaluators.suites.inspect.process import Description, Requests
from sweeps.core import Decoding, InputError, Item, Reply, Verdict, derive_seed, first_line
from sweeps.primitives.secrets import redacted_message

_MADE_UP = Reply("ANSWER: A\nGRADE: I", "stop", 1, 1)
_TRIAL_TURNS = 8


class Calls:
    def __init__(self, loaded: LoadedTask, ask_parent: Callable[[Requests], list[Reply]]) -> None:
        self._loaded = loaded
        self._ask_parent = ask_parent

    def describe(self) -> Description:
        return self._description

    def solve(
        self,
        items: list[Item],
        seeds: list[int],
        decoding: Decoding,
        fixed: Mapping[str, Any],
        uses_grader: bool | None,
    ) -> list[Reply]:
        """A sandbox is gone once its sample is solved, so scorers that ask no model run now if there is one."""
        samples = [self._loaded.sample_of(item) for item in items]
        self._require_planned_files(items)
        scores_now = False
        if self._loaded.sandboxes:
            asks_grader = self._description.asks_grader if uses_grader is None else uses_grader
            scores_now = not asks_grader
        seed_of = {item.id: seed for item, seed in zip(items, seeds, strict=True)}
        with serving(Exchange(self._ask_parent, seed_of, decoding, fixed, POLICY)) as exchange:
            log = self._run(samples, score=scores_now)
        self._loaded.files.require_unchanged()
        solved = {str(sample.id): sample for sample in log.samples}
        return [_reply(log, solved[item.id], exchange.replies.get(item.id, [])) for item in items]

    def score(self, items: list[Item], replies: list[Reply], seed: int, decoding: Decoding | None) -> list[Verdict]:
        self._require_planned_files(items)
        logged = [self._logged(item, reply) for item, reply in zip(items, replies, strict=True)]
        seeds = {item.id: derive_seed(seed, item.id) for item in items}
        fixed = {"temperature": decoding.temperature} if decoding else {}
        with serving(Exchange(self._ask_parent, seeds, decoding, fixed)):
            errors = self._score(dict(zip(seeds, logged, strict=True)))
        self._loaded.files.require_unchanged()
        return [self._verdict(header, sample, error) for (header, sample), error in zip(logged, errors, strict=True)]

    def _require_planned_files(self, items: list[Item]) -> None:
        """A task that may have files is tried here too, to see that this process reads the same."""
        if self._loaded.sandboxes or any("files" in json.loads(item.payload) for item in items):
            payloads = {item.payload for item in self._description.items}
            if any(item.payload not in payloads for item in items):
                raise InputError(f"a file of {self._loaded.name} has changed since the plan was made. Run it again.")

    @cached_property
    def _description(self) -> Description:
        loaded = self._loaded
        requests = Requests()
        items = loaded.items()

        def made_up(batch: Requests) -> list[Reply]:
            requests.extend(batch)
            return [_MADE_UP] * len(batch)

        first = items[0]
        seeds = {first.id: 0}
        if loaded.sandboxes:  # a plan starts no sandbox
            tried = self._logged(first, _MADE_UP)
        else:
            with serving(Exchange(made_up, seeds, Decoding(), only_model=POLICY)):
                log = self._run([loaded.sample_of(first)], turn_limit=_TRIAL_TURNS)
            tried = log, log.samples[0]
        tools = next((request.tools for request, _ in requests if request.tools), ())
        features = {feature for _, decoding in requests for feature in decoding.features}
        with serving(Exchange(made_up, seeds, Decoding())) as grading:
            self._score({first.id: tried})
        is_rate, notes = describe_scores(loaded, tried[1].scores or {})
        if (loaded.task.epochs or 1) > 1:
            notes.append(f"the task's {loaded.task.epochs} epochs give way to the mean of repeats.generations.")
        items = loaded.with_files([replace(item, tools=tools) for item in items])
        return Description(
            items=items,
            is_rate=is_rate,
            notes=notes,
            features=features,
            asks_grader=bool(grading.replies),
            has_local_sandbox="local" in loaded.sandboxes,
            wrote_files=bool(loaded.files.written),
        )

    def _run(self, samples: list[Sample], task: Any = None, *, score: bool = False, **limits: Any) -> EvalLog:
        task = copy(task or self._loaded.task)
        task.dataset = MemoryDataset(deepcopy(samples), task.dataset.name, task.dataset.location)
        with tempfile.TemporaryDirectory() as folder:
            [log] = inspect_ai.eval(
                task,
                model=f"steady/{POLICY}",
                epochs=1,
                score=score,
                fail_on_error=False,
                max_connections=MOST_IN_FLIGHT,
                max_samples=None if self._loaded.sandboxes else MOST_IN_FLIGHT,
                display="none",
                ctl_server=False,
                acp_server=False,
                log_dir=folder,
                log_realtime=False,
                **limits,
            )
            if log.status != "success":
                raise RuntimeError(log.error.message if log.error else log.status)
            return read_eval_log(log.location, resolve_attachments=True)

    def _logged(self, item: Item, reply: Reply) -> tuple[EvalLog, EvalSample]:
        """The header and sample that a reply's details hold. A reply from a file has none, and is taken as one turn."""
        sample = self._loaded.sample_of(item)
        if reply.details:
            details = json.loads(reply.details)
            return EvalLog.model_validate(details["header"]), EvalSample.model_validate(details["sample"])
        output = their_output(POLICY, reply, [], 0)
        given = {
            "input": sample.input,
            "choices": sample.choices,
            "target": sample.target,
            "metadata": sample.metadata or {},
        }
        return self._header, EvalSample(
            id=sample.id, epoch=1, **given, messages=[*messages_of(sample), output.message], output=output
        )

    @cached_property
    def _header(self) -> EvalLog:
        return self._run([Sample("none")], inspect_ai.Task(name=self._loaded.task.name, solver=_nothing()))

    def _score(self, logged: Mapping[str, tuple[EvalLog, EvalSample]]) -> list[str | None]:
        """Add their scores to the samples, and give each one's first error. A scorer that fails stops no other."""

        async def score_sample(item: str, header: EvalLog, sample: EvalSample) -> str | None:
            scored_sample.set(item)
            failure = None
            for name, scorer in self._loaded.scorers.items():
                if name not in (sample.scores or {}):
                    try:
                        await _run_score_task(header, sample, [scorer], grader, {}, "append", score_names=[name])
                    except Exception as error:
                        failure = failure or f"the scorer {name} raised {type(error).__name__}: {first_line(error)}"
            return failure

        async def score_all() -> list[str | None]:
            return list(await asyncio.gather(*(score_sample(item, *pair) for item, pair in logged.items())))

        grader = get_model(f"steady/{GRADER}", memoize=False)
        return asyncio.run(score_all())

    def _verdict(self, header: EvalLog, sample: EvalSample, error: str | None) -> Verdict:
        given = named_values(sample.scores or {})
        values = {}
        for name in self._description.is_rate:
            number = as_number(given.get(name))
            if number is None:
                error = error or f"the task gave no number for {name}"
            else:
                values[name] = number
        return Verdict(values, error, _as_json(header, sample))


@solver  # type: ignore[untyped-decorator]
def _nothing() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        return state

    return solve


def _reply(log: EvalLog, sample: EvalSample, turns: list[Reply]) -> Reply:
    """The sample's final output, with the tokens of all its turns."""
    prompt_tokens = sum(turn.prompt_tokens for turn in turns)
    new_tokens = sum(turn.new_tokens for turn in turns)
    details = _as_json(log, sample)
    if sample.error:
        reasons = [turn.missing for turn in turns if turn.missing]
        reason = reasons[0] if reasons else f"the sample failed: {redacted_message(sample.error.message)[:200]}"
        return Reply("", "failed", prompt_tokens, new_tokens, missing=reason, details=details)
    completion = sample.output.completion
    last = turns[-1] if turns and turns[-1].answer == completion else Reply(completion, "stop", 0, 0)
    if any(turn.finish_reason == "length" for turn in turns):
        last = replace(last, finish_reason="length")
    return replace(last, prompt_tokens=prompt_tokens, new_tokens=new_tokens, details=details)


def _as_json(header: EvalLog, sample: EvalSample) -> str:
    """All that a log needs of a sample. `sweeps.report.inspect_logs` puts them together."""
    left_out = {"samples": True, "reductions": True, "results": True, "eval": {"dataset": {"sample_ids"}}}
    parts = {
        "header": header.model_dump(mode="json", exclude=left_out, exclude_none=True),
        "sample": json.loads(sample.model_dump_json(exclude_none=True)),
        "summary": json.loads(sample.summary().model_dump_json(exclude_none=True)),
    }
    return json.dumps(parts, ensure_ascii=False)
