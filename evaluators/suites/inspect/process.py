"""Runs Inspect in child processes. It keeps its state in globals, so one process can serve one call at a time."""

import os
import subprocess
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from importlib.util import find_spec
from multiprocessing import Pipe
from threading import Lock
from typing import Annotated, Any

from pydantic import Field

from evaluators.suites.inspect.protocol import Ask, Description, Failed, Requests
from sweeps.core import UNKEYED, InputError, Reply, Settings, UnitError, digest, first_line
from sweeps.primitives.secrets import child_environment

Model = Callable[[Requests], list[Reply]]
_idle: defaultdict[str, list["_Process"]] = defaultdict(list)
_descriptions: dict[str, Description] = {}
_lock = Lock()


class NamedTask(Settings):
    """The settings that name an Inspect task. What the task holds is keyed through its items."""

    task: Annotated[str, Field(min_length=1), UNKEYED]
    """A task of an installed package, as `inspect_evals/gsm8k`, or of a file, as `tasks.py` or `tasks.py@name`."""
    task_args: dict[str, Any] = Field(default_factory=dict)
    """The task's arguments, which Inspect takes as `-T`."""
    keep_env: Annotated[list[str], UNKEYED] = Field(default_factory=list)
    """The secret variables that the task may see, such as HF_TOKEN for a gated data set. It sees no others."""

    def _description(self, *, reload: bool = False) -> Description:
        """The task is loaded once in each process that scores, and anew for each plan."""
        if reload:
            with _lock:
                _idle.pop(self._identity, None)
        if reload or self._identity not in _descriptions:
            _descriptions[self._identity] = self._call("describe", fails_with=InputError)
        return _descriptions[self._identity]

    def _call(
        self, name: str, *arguments: Any, model: Model | None = None, fails_with: type[Exception] = UnitError
    ) -> Any:
        """Call a function of `child.calls`. `model` answers the requests that Inspect makes meanwhile."""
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
        self._connection, theirs = Pipe()
        self._task = named.task, named.task_args
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the child
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-m", "evaluators.suites.inspect.child", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=variables | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
            )
        weakref.finalize(self, _end, child, self._output)

    def call(self, name: str, arguments: tuple[Any, ...], model: Model | None) -> Any:
        self._connection.send((self._task, name, arguments))
        while isinstance(received := self._receive(), Ask):
            assert model is not None
            self._connection.send(_answered(model, received.requests))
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
