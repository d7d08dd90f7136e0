"""Runs Inspect in child processes. It keeps its state in globals, so one process can serve one call at a time."""

import os
import subprocess
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from multiprocessing import Pipe
from threading import Lock, Semaphore
from typing import Annotated, Any

from pydantic import Field

from sweeps.core import (
    UNKEYED,
    Decoding,
    Feature,
    InputError,
    Item,
    Reply,
    Request,
    Settings,
    UnitError,
    digest,
    first_line,
)
from sweeps.primitives.secrets import child_environment

Requests = list[tuple[Request, Decoding]]
Model = Callable[[Requests], list[Reply]]

_idle: defaultdict[str, list["_Process"]] = defaultdict(list)
_descriptions: dict[str, "Description"] = {}
_lock = Lock()
_may_call = Semaphore(4)
"""Each call at a time needs a child, which loads the task and its data. An engine may make 32 calls at once."""


@dataclass(frozen=True)
class Ask:
    """From Inspect's process, in the middle of a call: requests for the model that the call was given."""

    requests: Requests


@dataclass(frozen=True)
class Failed:
    """From Inspect's process, in place of a call's result."""

    message: str


@dataclass
class Description:
    """What a task holds, and what a trial on one sample with a made-up reply showed it to do."""

    items: list[Item] = field(default_factory=list)
    is_rate: dict[str, bool] = field(default_factory=dict)
    """For each score, whether it lies between 0 and 1."""
    notes: list[str] = field(default_factory=list)
    features: set[Feature] = field(default_factory=set)
    asks_grader: bool = False
    has_local_sandbox: bool = False
    wrote_files: bool = False


class NamedTask(Settings):
    """The settings that name an Inspect task. What the task holds is keyed through its items."""

    task: Annotated[str, Field(min_length=1), UNKEYED]
    """A task of an installed package, as `inspect_evals/gsm8k`, or of a file, as `tasks.py` or `tasks.py@name`."""
    task_args: dict[str, Any] = Field(default_factory=dict)
    """The task's arguments, which Inspect takes as `-T`."""
    keep_env: Annotated[list[str], UNKEYED] = Field(default_factory=list)
    """The secret variables that the task may see, such as HF_TOKEN for a gated data set. It sees no others."""

    def _description(self) -> Description:
        """The task is loaded once in each process that scores."""
        if self._identity not in _descriptions:
            _descriptions[self._identity] = self._call("describe", fails_with=InputError)
        return _descriptions[self._identity]

    def _reload(self) -> Description:
        """Load the task anew, as each plan does."""
        with _lock:
            _idle.pop(self._identity, None)
        description: Description = self._call("describe", fails_with=InputError)
        _descriptions[self._identity] = description
        return description

    def _call(
        self, name: str, *arguments: Any, model: Model | None = None, fails_with: type[Exception] = UnitError
    ) -> Any:
        """Call a function of `child.calls`. `model` answers the requests that Inspect makes meanwhile."""
        with _may_call:
            with _lock:
                process = _idle[self._identity].pop() if _idle[self._identity] else _Process(self)
            result = process.call(name, arguments, model)
            if isinstance(result, Failed):
                raise fails_with(result.message)
            with _lock:
                _idle[self._identity].append(process)
        return result

    @property
    def _identity(self) -> str:
        return digest([self.task, self.task_args, self.keep_env])


class _Process:
    """A child that has loaded one task. It ends when this object is dropped, or when its parent ends."""

    def __init__(self, named: NamedTask) -> None:
        if not find_spec("inspect_ai"):
            raise InputError('suite=inspect needs Inspect. Install it with: pip install ".[inspect-ai]"')
        variables = {
            name: value
            for name, value in child_environment(named.keep_env).items()
            if name in named.keep_env or not (name.startswith("INSPECT_") or name.endswith("_API_KEY"))
        }
        self._connection, child_end = Pipe()
        self._task = named.task, named.task_args
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the child
        with child_end:
            child = subprocess.Popen(
                [sys.executable, "-m", "evaluators.suites.inspect.child", str(child_end.fileno())],
                pass_fds=[child_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=variables | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
            )
        weakref.finalize(self, _end, child, self._output)

    def call(self, name: str, arguments: tuple[Any, ...], model: Model | None) -> Any:
        self._connection.send((self._task, name, arguments))
        received = self._receive()
        while isinstance(received, Ask):
            assert model is not None
            self._connection.send(_answered(model, received.requests))
            received = self._receive()
        return received

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self._output.seek(0)
            last = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
            return Failed(f"Inspect's process ended unexpectedly. {last}".strip())


def _answered(model: Model, requests: Requests) -> list[Reply]:
    """A request that the engine refuses, as one that outgrew the context, fails alone."""
    try:
        return model(requests)
    except InputError as error:
        if len(requests) == 1:
            return [Reply("", "failed", 0, 0, missing=first_line(error))]
    half = len(requests) // 2
    return _answered(model, requests[:half]) + _answered(model, requests[half:])


def _end(child: subprocess.Popen[bytes], output: Any) -> None:
    child.kill()
    child.wait()
    output.close()
