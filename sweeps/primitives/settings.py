"""Typed settings: how they are validated, built from `_target_`, resolved and keyed."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Annotated, Any, ClassVar, Self, Union, cast, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ModelWrapValidatorHandler, model_validator
from pydantic_core import PydanticCustomError, to_jsonable_python

from sweeps.primitives.cards import ANY_CPU, ANY_GPU, Card
from sweeps.primitives.public_names import public_name
from sweeps.primitives.text import first_line, suggest

UNKEYED = "unkeyed"
"""Marks a setting that cannot change a result, such as a path or a resource: `Annotated[int, UNKEYED]`."""
UNTRACKED = "untracked"
"""Marks a plug-in's setting that names a file or folder whose content is no input, such as a log or a cache."""


@dataclass(frozen=True)
class Since:
    """Marks a setting that was added after units were stored: `Annotated[str, Since("sft")]`.

    At `earlier_value`, which is how those units behaved, the setting is in no key. So they stay valid.
    """

    earlier_value: Any


@dataclass(frozen=True)
class Hardware:
    """What the machine that does the work offers."""

    gpu: bool
    bfloat16: bool
    vllm: bool
    memory_bytes: int = 0
    """The memory of one GPU, or else of the machine. 0 if it is not known."""
    card: Card | None = None
    """The kind of GPU, if its rates are known."""

    @property
    def rates(self) -> Card:
        """The card, or a rough stand-in for it."""
        return self.card or (ANY_GPU if self.gpu else ANY_CPU)


class Choices:
    """The `auto` choices of one results folder: made once, then repeated on every machine."""

    def __init__(self, recorded: Mapping[str, str], probe: Callable[[], Hardware]) -> None:
        self.made = dict(recorded)
        self._probe = probe
        self.local_revisions: dict[str, str] = {}
        """The digest of each local model's folder. These hold for one run, and are not recorded."""

    @cached_property
    def hardware(self) -> Hardware:
        """The workers' hardware. It is slow the first time, so read it only inside a `decide` function."""
        return self._probe()

    def once(self, name: str, decide: Callable[[], str]) -> str:
        if name not in self.made:
            self.made[name] = decide()
        return self.made[name]


class Settings(BaseModel):
    """Frozen, validated settings. Document each field in a string below it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls, given: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, Mapping):
            return handler(given)
        if issubclass(cls, Component) and ("_target_" in given or inspect.isabstract(cls)):
            rest = {key: value for key, value in given.items() if key != "_target_"}
            return cast(Self, find_target(given.get("_target_"), cls).model_validate(rest))
        for key, value in given.items():
            if key not in cls.model_fields:
                context = {"key": str(key), "owner": cls.__name__, "valid": list(cls.model_fields)}
                raise PydanticCustomError("unknown_setting", "{key} is not a setting of {owner}", context)
            if isinstance(value, bool) and _takes_only_numbers(cls.model_fields[key].annotation):
                raise ValueError(f"{key} must be a number, not {str(value).lower()}")
        return handler(given)

    def resolve(self, choices: Choices) -> Self:
        """A copy that means the same on every machine: no `auto`, no moving revision, no relative path."""
        resolved = {name: resolve_all(value, choices) for name, value in self if name != "model"}
        if (model := getattr(self, "model", None)) is not None:  # what its name means is up to the engine beside it
            is_local = getattr(resolved.get("engine"), "local", True)
            resolved["model"] = resolve_all(model, choices) if is_local else model.as_hosted()
        return self.model_copy(update=resolved)

    def to_config(self, *, keyed_only: bool = False) -> dict[str, Any]:
        """These settings as plain data. With `keyed_only`, just what goes into a unit's key.

        A setting at an empty default (None, false, 0, no entries) is in no key, so adding one keeps old units valid.
        A new setting with any other default needs `Since`.
        """

        def is_keyed(name: str, value: Any) -> bool:
            field = type(self).model_fields[name]
            if UNKEYED in field.metadata:
                return False
            for mark in field.metadata:
                if isinstance(mark, Since):
                    return bool(value != mark.earlier_value)
            return bool(value or value != field.get_default(call_default_factory=True))

        return {name: _plain(value, keyed_only) for name, value in self if not keyed_only or is_keyed(name, value)}


class Component(Settings):
    """Settings with behaviour, which a config names by `_target_`."""

    version: ClassVar[int] = 1
    """The version of its results. Raise it when they change in a way that its own code and files do not show."""

    keyed_as: ClassVar[str | None] = None
    """The `module.Class` in its units' keys, which lets the class move. Subclasses do not inherit it.

    It is stored as the `_target_`, so it must stay importable. Default: where the class is now.
    """

    def to_config(self, *, keyed_only: bool = False) -> dict[str, Any]:
        head: dict[str, Any] = {"_target_": target_of(type(self))}
        if keyed_only:
            head["version"] = self.version
        return head | super().to_config(keyed_only=keyed_only)


class Resources(Settings):
    """The CPUs and GPUs that one trial or actor holds while it runs."""

    cpus: Annotated[float, Field(ge=0)] | None = None
    """The number of CPU cores. Default: 1 beside a GPU, and otherwise half of a node's cores."""
    gpus: Annotated[float, Field(ge=0)] | None = None
    """The number of GPUs. Less than 1 shares a GPU. Default: 1 where the cluster has GPUs."""
    max_workers: Annotated[int, Field(ge=1)] | None = None
    """The most trials or actors of this kind at once. Default: as many as fit."""

    @model_validator(mode="after")
    def _whole_above_one(self) -> Self:
        for name, amount in (("cpus", self.cpus), ("gpus", self.gpus)):
            if amount and amount > 1 and amount % 1:
                raise ValueError(f"{name} is {amount}, but above 1 it must be a whole number")
        return self


def target_of(cls: type) -> str:
    """The dotted name by which configs and keys know a class."""
    return vars(cls).get("keyed_as") or f"{public_name(cls.__module__)}.{cls.__qualname__}"


def find_target(target: object, contract: type[Any]) -> type[Any]:
    kind = contract.__name__.lower()
    if not isinstance(target, str) or "." not in target.strip("."):
        raise ValueError(f"no {kind} is chosen. Pick one with {kind}=NAME, or set _target_ to module.Class")
    module_name, _, name = target.rpartition(".")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise ValueError(f"cannot import {module_name}: {type(error).__name__}: {first_line(error)}") from error
    found = getattr(module, name, None)
    if found is None:
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        raise ValueError(f"{module_name} has no {name}. {suggest(name, classes)}")
    if not (isinstance(found, type) and issubclass(found, contract)):
        raise ValueError(f"{target} is not a subclass of sweeps.core.{contract.__name__}")
    if inspect.isabstract(found):
        raise ValueError(f"{target} does not define {', '.join(sorted(vars(found)['__abstractmethods__']))}")
    return found


def resolve_all(value: Any, choices: Choices) -> Any:
    """The value, with every Settings in it resolved."""
    if isinstance(value, Settings):
        return value.resolve(choices)
    if isinstance(value, dict):
        return {key: resolve_all(member, choices) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(resolve_all(member, choices) for member in value)
    return value


def _takes_only_numbers(annotation: Any) -> bool:
    """Whether a field takes only numbers. A bool given to it is refused: pydantic would make it 0 or 1."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return bool not in get_args(annotation) and any(map(_takes_only_numbers, get_args(annotation)))
    return annotation in (int, float)


def _plain(value: Any, keyed_only: bool) -> Any:
    if isinstance(value, Settings):
        return value.to_config(keyed_only=keyed_only)
    if isinstance(value, dict):
        return {str(key): _plain(member, keyed_only) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(member, keyed_only) for member in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(member, keyed_only) for member in value), key=repr)
    return to_jsonable_python(value)
