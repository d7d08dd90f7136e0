"""What a machine's hardware offers, and dividing a cluster's devices among pools of workers."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from sweeps.core import Hardware, InputError, Resources, first_line

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def probe_hardware(*, use_gpu: bool) -> Hardware:
    import torch

    gpu = use_gpu and torch.cuda.is_available()
    if use_gpu and not gpu and torch.cuda.device_count():  # the driver lists GPUs, and CUDA cannot use them
        raise InputError(
            f"this machine has a GPU that torch {torch.__version__} cannot use ({_cuda_problem()}). Update NVIDIA's "
            "driver, or install a torch that was built for its CUDA. To run on the CPU, set cluster.gpus=0."
        )
    # Emulated bfloat16 does not count: on a CPU with AVX2 alone, it is over 100 times slower than float32.
    bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False) if gpu else torch.cpu._is_avx512_bf16_supported()
    memory = torch.cuda.get_device_properties(0).total_memory if gpu else _main_memory_bytes()
    return Hardware(gpu=gpu, bfloat16=bool(bfloat16), vllm=find_spec("vllm") is not None, memory_bytes=memory)


def _cuda_problem() -> str:
    import torch

    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return "CUDA did not start"


def _main_memory_bytes() -> int:
    """A container may have less than its machine."""
    limits = [file.read_text().strip() for file in _CONTAINER_LIMITS if file.is_file()]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *map(int, filter(str.isdecimal, limits))])


_ROUNDING = 1e-9
_RUNS_SHARING_A_GPU = (4, 2, 1)
_LEAD_TO_DISPLACE = 1.25
"""How much more work a new replica must be given than a running one has, to take its device."""


@dataclass(frozen=True)
class Amount:
    cpus: float
    gpus: float

    def holds(self, other: "Amount") -> bool:
        return other.cpus <= self.cpus + _ROUNDING and other.gpus <= self.gpus + _ROUNDING

    def __str__(self) -> str:
        counts = {"GPU": self.gpus, "CPU": self.cpus}
        return " and ".join(f"{n:g} {unit}{'' if n == 1 else 's'}" for unit, n in counts.items())


@dataclass(frozen=True)
class Demand:
    """What one pool could use now."""

    name: str
    each: Amount
    least: int
    most: int
    greedy: bool = False
    """Whether it is served in full before the others get more than their least."""
    waiting: int = 0
    """The number of its tasks that are ready or running."""
    remaining_s: float | None = None
    """The time that one worker would need for all its unfinished units. None until one has been timed."""
    held: int = 0
    """The number of workers that it has now."""
    restart_s: float = 0.0
    """The time of work that is lost if one of them is stopped, and another started in its place."""


def total_of(nodes: Sequence[Amount]) -> Amount:
    return Amount(sum(node.cpus for node in nodes), sum(node.gpus for node in nodes))


def amount_for(resources: Resources, nodes: Sequence[Amount]) -> Amount:
    """A request with its defaults filled in."""
    gpus = float(any(node.gpus for node in nodes)) if resources.gpus is None else resources.gpus
    if resources.cpus is not None:
        return Amount(resources.cpus, gpus)
    # Two workers to a node: on small models that beats one with every core, and more would multiply the memory.
    return Amount(1 if gpus else max(1, min((node.cpus for node in nodes if node.cpus), default=1) // 2), gpus)


def shared_amount(each: Amount, nodes: Sequence[Amount], runs: int, runs_per_gpu: int) -> Amount:
    """A part of a GPU in place of a whole one, for runs that are too small to fill it and more than the GPUs."""
    total = total_of(nodes)
    most = min(runs_per_gpu, runs // total.gpus, total.cpus // (total.gpus * max(each.cpus, _ROUNDING)))
    return Amount(each.cpus, 1 / next(count for count in _RUNS_SHARING_A_GPU if count <= max(most, 1)))


def divide(nodes: Sequence[Amount], demands: Sequence[Demand]) -> list[int]:
    """How many workers each demand gets.

    First each gets its least, then the greedy ones their most, and then every other one worker. The rest go one by
    one to the demand with the most work for each worker, so that all would end together.
    """
    free = list(nodes)
    granted = [0] * len(demands)

    def grant(index: int) -> bool:
        each = demands[index].each
        roomy = [place for place, node in enumerate(free) if node.holds(each)]
        if not roomy or granted[index] >= demands[index].most:
            return False
        place = min(roomy, key=lambda place: (free[place].gpus, free[place].cpus))
        free[place] = Amount(free[place].cpus - each.cpus, free[place].gpus - each.gpus)
        granted[index] += 1
        return True

    largest_first = sorted(range(len(demands)), key=lambda i: (-demands[i].each.gpus, -demands[i].each.cpus))
    for index in largest_first:
        while granted[index] < demands[index].least and grant(index):
            pass
    for index in largest_first:
        while demands[index].greedy and grant(index):
            pass
    for index in sorted(largest_first, key=lambda index: not demands[index].waiting):
        if not granted[index]:
            grant(index)
    growing = [index for index in largest_first if granted[index] < demands[index].most]
    is_timed = all(demands[index].remaining_s is not None for index in growing)
    while growing:
        index = max(growing, key=lambda index: _claim(demands[index], granted[index] + 1, is_timed))
        if not grant(index):
            growing.remove(index)
    return granted


def _claim(demand: Demand, worker: int, is_timed: bool) -> float:
    """The strength of a demand's claim to its n-th worker. A running one keeps its device unless clearly outdone."""
    is_running = worker <= demand.held
    if not is_timed:
        return math.inf if is_running else (demand.waiting + 1) / worker
    each_s = (demand.remaining_s or 0) / worker
    return _LEAD_TO_DISPLACE * each_s + demand.restart_s if is_running else each_s


def choose_schedule(asked: str, nodes: Sequence[Amount], needs: Sequence[tuple[str, Amount]]) -> str:
    """`streaming` or `staged`.

    `needs` is what one worker of each pool asks for. Raises InputError if one cannot fit.
    """
    for name, each in needs:
        if not any(node.holds(each) for node in nodes):
            largest = max(nodes, key=lambda node: (node.gpus, node.cpus))
            hint = "Lower its resources, or add a node that large."
            if each.gpus and not largest.gpus:
                hint = "To run on the CPU, leave its resources.gpus unset, and use engine=transformers."
            raise InputError(f"{name} needs {each} on one node, and the largest node has {largest}. {hint}")
    fits = all(divide(nodes, [Demand(name, each, 1, 1) for name, each in needs]))
    if asked == "streaming" and not fits:
        listed = "; ".join(f"{name}: {each}" for name, each in needs)
        raise InputError(
            f"streaming needs room for all of these at once ({listed}), and the cluster has {total_of(nodes)}. "
            "Use cluster.schedule=staged."
        )
    if asked == "auto":
        return "streaming" if fits and any(each.gpus for _, each in needs) else "staged"
    return asked
