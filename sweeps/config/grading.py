"""The settings of `sweeps grade`, `audit-judge` and `replay`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field

from sweeps.config.compose import Composer
from sweeps.config.overrides import last_value, single_changes
from sweeps.config.validation import validate
from sweeps.core import Decoding, Engine, InputError, Judge, Model, Settings, Suite, TableFile, suggest

J = TypeVar("J", bound="Judging")


class JudgeRepeats(Settings):
    """The repeats of `sweeps grade` and `sweeps audit-judge`."""

    judge_passes: Annotated[int, Field(ge=1, le=1000)] = 1
    """The number of times that each reply is graded."""


class Judging(Settings):
    """What `sweeps grade` and `sweeps audit-judge` share."""

    judge: Judge
    seed: int = 0
    """The seed of the judge's sampling."""
    repeats: JudgeRepeats = JudgeRepeats()
    columns: dict[str, str] = Field(default_factory=dict)
    """The file's name for each of our columns: `{response: completion}`."""


class Grading(Judging):
    """The keys of `sweeps grade`."""

    suite: Suite
    responses: Annotated[str, Field(min_length=1)]
    """A table with the column `response`, and `id` or `prompt`; perhaps also `candidate`, `seed` and `generation`."""

    @property
    def file(self) -> TableFile:
        return TableFile(path=self.responses, columns=self.columns)


class Auditing(Judging):
    """The keys of `sweeps audit-judge`."""

    repeats: JudgeRepeats = JudgeRepeats(judge_passes=2)
    labels: Annotated[str, Field(min_length=1)]
    """A table with the columns `prompt` and `response`, and labels: in a column that is named after a value of the
    judge's verdicts, such as `harmful`, or in `label`. A pairwise judge also needs the column `baseline`."""
    verdict: str | None = None
    """The value that the column `label` holds. Default: `refusal`, where 1 is a full or partial refusal; or else the
    judge's only value."""
    suite: Suite | None = None
    """A suite whose rubric the judge follows, to audit that rubric's values. Its items are not read."""

    @property
    def file(self) -> TableFile:
        return TableFile(path=self.labels, columns=self.columns)


class Replaying(Settings):
    """The keys of `sweeps replay`."""

    responses: Annotated[str, Field(min_length=1)]
    """A table with the columns `prompt` and `response`, and perhaps `system` and `prefill`."""
    columns: dict[str, str] = Field(default_factory=dict)
    """The file's name for each of our columns: `{response: completion}`."""
    model: Model
    adapter: Annotated[str, Field(min_length=1)] | None = None
    """A peft folder, if the checkpoint is an adapter of `model`."""
    engine: Engine
    decoding: Decoding
    """The sampling parameters with which the samples are said to have been drawn."""
    regenerations: Annotated[int, Field(ge=1, le=1000)] = 8
    """The number of times that each sample's prompt is answered again."""
    limit: Annotated[int, Field(ge=1)] = 1000
    """The number of samples to use, drawn at random."""
    error_rate: Annotated[float, Field(ge=0.001, lt=1)] = 0.05
    """The greatest chance that an honest file is flagged."""
    seed: int = 0
    """The seed of the regenerated replies."""

    @property
    def file(self) -> TableFile:
        return TableFile(path=self.responses, columns=self.columns)


def load_replaying(arguments: Sequence[str], user_conf: Path = Path("conf")) -> Replaying:
    given = Composer(user_conf, "replay").settings(single_changes(arguments), (), keep=False)
    decoding = given.get("decoding", {})
    if isinstance(decoding, dict) and "temperature" not in decoding:
        raise InputError(
            "say how the samples were drawn: decoding.temperature=T, and decoding.max_new_tokens if some were cut off."
        )
    return validate(Replaying, given)


def load_judging(schema: type[J], arguments: Sequence[str], user_conf: Path = Path("conf")) -> tuple[J, str]:
    """The settings, and the name of the suite if there is one."""
    composer = Composer(user_conf, "grading")
    changes = single_changes(arguments)
    class_name = last_value(changes, "suite._target_").rpartition(".")[2]
    suite = last_value(changes, "suite") or class_name.lower()
    if schema is Grading and not suite:
        raise InputError(
            f"name a suite with suite=NAME, or your own with suite._target_. {suggest('', composer.groups['suite'])}"
        )
    return validate(schema, composer.settings(changes, (), keep=False)), suite
