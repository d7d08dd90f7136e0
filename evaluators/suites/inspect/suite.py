"""Any task of Inspect. Its solver runs as a generation, and its scorers as a judge pass."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from evaluators.judges.rubric import RubricJudge
from evaluators.suites.inspect.process import NamedTask, Requests
from evaluators.suites.inspect.scorers import TaskScorers
from sweeps.core import (
    UNKEYED,
    Choices,
    Decoding,
    Feature,
    InputError,
    InteractiveSuite,
    Item,
    Judge,
    Metric,
    Policy,
    Reply,
    Verdict,
    short_list,
    with_system_prompt,
)


class InspectSuite(InteractiveSuite, NamedTask):
    """A task's own generation settings are laid over the sweep's `decoding`, and the suite's over both."""

    better: Annotated[dict[str, Literal["higher", "lower"]], UNKEYED] = Field(default_factory=dict)
    """The good direction of each score, which a task does not state. Default: `higher`."""
    uses_grader: bool | None = None
    """Whether the task's scorers ask a model. Default: as they do in a trial on one sample."""
    allow_unsafe_code: Annotated[bool, UNKEYED] = False
    """Allow a task whose sandbox is `local`, where the model's commands run with the worker's rights."""

    def resolve(self, choices: Choices) -> Self:
        location, at, name = self.task.partition("@")
        path = Path(location).expanduser()
        if path.exists():
            return super().resolve(choices).model_copy(update={"task": f"{path.absolute()}{at}{name}"})
        if path.suffix == ".py":
            raise InputError(f"there is no file {path.absolute()}.")
        return super().resolve(choices)

    def items(self) -> list[Item]:
        description = self._reload()
        if description.wrote_files:  # a cache that the first load filled is an input of every later load
            description = self._reload()
        if description.has_local_sandbox and not self.allow_unsafe_code:
            raise InputError(f"{self.task} runs commands with no isolation. To allow that, set allow_unsafe_code.")
        if unknown := sorted(self.better.keys() - description.is_rate.keys()):
            raise InputError(
                f"better names {short_list(unknown)}. The task's scores are {short_list(description.is_rate)}."
            )
        return description.items

    def metrics(self) -> list[Metric]:
        metrics = []
        for name, is_rate in self._description().is_rate.items():
            low, high = (0.0, 1.0) if is_rate else (None, None)
            metrics.append(Metric(name, self.better.get(name, "higher"), low, high, needs=(name,)))
        return metrics

    def notes(self) -> list[str]:
        notes = list(self._description().notes)
        if self.needs_judge:
            notes.append("the judge's model follows the task's own grading prompt, on which it has no audit.")
        return notes

    @property
    def needs_judge(self) -> bool:
        return self._description().asks_grader if self.uses_grader is None else self.uses_grader

    def graded_by(self, judge: Judge | None) -> Judge:
        if judge and not isinstance(judge, RubricJudge):
            raise InputError(
                f"{self.task} asks a model to grade, and the {judge.name} judge cannot follow its prompt. "
                "judge=rubric and judge=openai can."
            )
        return TaskScorers(task=self.task, task_args=self.task_args, keep_env=self.keep_env, grader=judge)

    def features(self, item: Item, decoding: Decoding) -> set[Feature]:
        return decoding.features | self._description().features

    def payload_at_any_limit(self, item: Item) -> str:
        return item.payload

    def is_cut_off(self, item: Item, reply: Reply) -> bool:
        """Whether any turn met a limit other than the task's own `max_tokens`, or met that before its answer began."""
        if not reply.details:
            return super().is_cut_off(item, reply)
        for event in json.loads(reply.details)["sample"].get("events", []):
            choices = event["output"]["choices"] if event["event"] == "model" else []
            if choices and choices[0]["stop_reason"] == "max_tokens":
                stated = event["config"].get("max_tokens")
                is_the_tasks_own = stated is not None and self.decoding.get("max_new_tokens", stated) == stated
                if not (is_the_tasks_own and event["output"].get("completion")):
                    return True
        return False

    def respond(self, items: Sequence[Item], seeds: Sequence[int], decoding: Decoding, policy: Policy) -> list[Reply]:
        def model(requests: Requests) -> list[Reply]:
            prompted = []
            for request, its_decoding in requests:
                messages = with_system_prompt(request.messages, policy.model)
                prompted.append((replace(request, messages=messages), its_decoding))
            return policy.generate(prompted)

        asked = list(items), list(seeds), decoding, self.decoding, self.uses_grader
        replies: list[Reply] = self._call("solve", *asked, model=model)
        return replies

    def score(self, item: Item, reply: Reply, verdict: Verdict) -> dict[str, float | None]:
        return {metric.name: verdict.values.get(metric.name) for metric in self.metrics()}
