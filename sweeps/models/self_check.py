"""A fast path's check of itself against the plain one, on the device that it is about to run on."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from sweeps.primitives.text import first_line

_TOLERANCE = {False: 1e-3, True: 0.03}
"""The greatest relative error of one operation, by whether it is computed in 16 bits."""
_verdicts: dict[Hashable, bool] = {}
_notes: list[str] = []


def passes_self_check(
    name: str,
    case: Hashable,
    fast: Callable[[], Sequence[Tensor]],
    plain: Callable[[], Sequence[Tensor]],
    *,
    slack: float = 1,
) -> bool:
    """Whether `fast` gives the tensors that `plain` gives, within rounding. If not, it warns and leaves a note.

    The functions run once in a process for each `case`, with equal random streams and with gradients on. They leave
    no trace on the caller's random streams or graph. `slack` widens the tolerance, for a path of many layers.
    """
    if (name, case) not in _verdicts:
        with _isolated():
            expected = plain()
        try:
            with _isolated():
                problem = _difference(fast(), expected, slack)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # such as a kernel that this device or this version of torch lacks
            problem = f"{type(error).__name__}: {first_line(error)}"
        _verdicts[name, case] = not problem
        if problem:
            _notes.append(f"A fast path, {name}, failed its self-check ({problem}). The plain one is used.")
            warnings.warn(_notes[-1], stacklevel=2)
    return _verdicts[name, case]


def self_check_notes() -> list[str]:
    """A note on each fast path that has failed its self-check in this process."""
    return list(dict.fromkeys(_notes))


def with_gradients(output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """An output, and the gradients of a random function of it."""
    direction = torch.randn(output.shape).to(output)
    return [output, *torch.autograd.grad(output, list(inputs), direction)]


@contextmanager
def _isolated() -> Iterator[None]:
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    # Gradient checkpointing would take what a check saves for part of the layer that it interrupts.
    own_graph = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad(), own_graph:
        torch.default_generator.manual_seed(0)
        if gpus:
            torch.cuda.manual_seed(0)
        yield


def _difference(actual: Sequence[Tensor], expected: Sequence[Tensor], slack: float) -> str:
    """How two lists of tensors differ, in words. Empty if they agree."""
    is_rounded = any(tensor.element_size() < 4 for tensor in (*actual, *expected))
    for fast, plain in zip(actual, expected, strict=True):
        if fast.shape != plain.shape:
            return f"it gives the shape {list(fast.shape)} for {list(plain.shape)}"
        distance = (fast.float() - plain.float()).norm()
        error = (distance / plain.float().norm().clamp(min=1e-30)).item()
        if not error <= slack * _TOLERANCE[is_rounded]:
            return f"it is off by {error:.1%}"
    return ""
