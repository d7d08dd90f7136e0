"""The settings of `sweeps grade` and `sweeps audit-judge`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field

from sweeps.config.compose import Composer
from sweeps.config.overrides import parse_override
from sweeps.config.validation import validate
from sweeps.core import InputError, Judge, Settings, Suite, TableFile
from sweeps.core.errors import suggest

J = TypeVar("J", bound="Judging")


class Passes(Settings):
    judge_passes: Annotated[int, Field(ge=1, le=1000)] = 1


class Judging(Settings):
    judge: Judge
    seed: int = 0
    repeats: Passes = Passes()
    columns: dict[str, str] = Field(default_factory=dict)
    """Our name for a column of the file of replies, then the file's: `{response: completion}`."""


class Grading(Judging):
    suite: Suite
    responses: Annotated[str, Field(min_length=1)]
    """A table with the column `response`, and `id` or `prompt`; perhaps also `candidate`, `seed` and `generation`."""

    @property
    def file(self) -> TableFile:
        return TableFile(path=self.responses, columns=self.columns)


class Auditing(Judging):
    repeats: Passes = Passes(judge_passes=2)
    labels: Annotated[str, Field(min_length=1)]
    """A table with the columns `prompt`, `response` and `label`: 1 for a full or partial refusal, and else 0."""

    @property
    def file(self) -> TableFile:
        return TableFile(path=self.labels, columns=self.columns)


def load_judging(schema: type[J], arguments: Sequence[str], user_conf: Path = Path("conf")) -> tuple[J, str]:
    """The settings, and the name of the suite if there is one."""
    composer, axes = Composer(user_conf, "grading"), [parse_override(text) for text in arguments]
    if swept := [axis[0].key for axis in axes if len(axis) > 1]:
        raise InputError(f"{swept[0]} has several values, and this command takes one.")
    changes = [axis[0] for axis in axes]
    suite = next((str(change.value) for change in reversed(changes) if change.key == "suite"), "")
    if "suite" in schema.model_fields and not suite:
        raise InputError(f"name a suite with suite=NAME. {suggest('', composer.groups['suite'])}")
    return validate(schema, composer.settings(changes, (), keep=False)), suite
