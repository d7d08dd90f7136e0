"""What a machine's hardware offers, and dividing a cluster's devices among pools of workers."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from sweeps.core import Hardware, InputError, Resources, first_line
from sweeps.primitives.cards import card_called, parse_hardware

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_MOST_CONTEXT_BYTES = 2 * 2**30
_ROUNDING = 1e-9
_RUNS_SHARING_A_GPU = (4, 2, 1)
_LEAD_TO_DISPLACE = 1.25
"""How much more work a new replica must be given than a running one has, to take its device."""


def probe_hardware(*, use_gpu: bool) -> Hardware:
    import torch

    has_gpu = use_gpu and torch.cuda.is_available()
    if use_gpu and not has_gpu and torch.cuda.device_count():  # the driver lists GPUs, and CUDA cannot use them
        raise InputError(
            f"this machine has a GPU that torch {torch.__version__} cannot use ({_cuda_problem()}). Update NVIDIA's "
            "driver: CUDA 13 needs 580 or newer. Or install a torch and a vLLM that were both built for the driver's "
            "CUDA. To run on the CPU, set cluster.gpus=0."
        )
    # Emulated bfloat16 does not count: on a CPU with AVX2 alone, it is over 100 times slower than float32.
    if has_gpu:
        bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        memory_bytes = torch.cuda.get_device_properties(0).total_memory
    else:
        bfloat16 = torch.cpu._is_avx512_bf16_supported()
        memory_bytes = _main_memory_bytes()
    has_vllm = find_spec("vllm") is not None
    card = card_called(torch.cuda.get_device_name(0)) if has_gpu else None
    return Hardware(gpu=has_gpu, bfloat16=bool(bfloat16), vllm=has_vllm, memory_bytes=memory_bytes, card=card)


def named_hardware(text: str) -> Hardware:
    """The hardware that `cluster.hardware` names. vLLM is taken to be installed there."""
    card, _ = parse_hardware(text)
    memory_bytes = round(card.memory_gib * 2**30)
    return Hardware(gpu=True, bfloat16=card.bfloat16_teraflops > 0, vllm=True, memory_bytes=memory_bytes, card=card)


def is_gpu_occupied(share: float) -> bool:
    """Whether other processes hold more of one of this worker's GPUs than its `share` of it leaves to them."""
    import torch

    for gpu in range(torch.cuda.device_count()):
        try:
            free, total = torch.cuda.mem_get_info(gpu)
        except RuntimeError as error:  # there may be no room even for a context
            return "out of memory" in str(error)
        of_others = total - free - torch.cuda.memory_reserved(gpu) - _MOST_CONTEXT_BYTES
        if of_others > (1 - min(share, 1)) * total:
            return True
    return False


def _cuda_problem() -> str:
    import torch

    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return "CUDA did not start"


def _main_memory_bytes() -> int:
    """A container may have less than its machine."""
    memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for file in _CONTAINER_LIMITS:
        limit = file.read_text().strip() if file.is_file() else ""
        if limit.isdecimal():
            memory_bytes = min(memory_bytes, int(limit))
    return memory_bytes


@dataclass(frozen=True)
class Amount:
    cpus: float
    gpus: float

    def holds(self, other: "Amount") -> bool:
        return other.cpus <= self.cpus + _ROUNDING and other.gpus <= self.gpus + _ROUNDING

    def fits_any(self, nodes: Sequence["Amount"]) -> bool:
        return any(node.holds(self) for node in nodes)

    def __str__(self) -> str:
        gpus = "GPU" if self.gpus == 1 else "GPUs"
        cpus = "CPU" if self.cpus == 1 else "CPUs"
        return f"{self.gpus:g} {gpus} and {self.cpus:g} {cpus}"


Need = tuple[str, Amount]
"""A pool's name, and what one of its workers holds."""


@dataclass(frozen=True)
class Demand:
    """What one pool could use now."""

    name: str
    per_worker: Amount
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
    gpus = resources.gpus
    if gpus is None:
        gpus = 1.0 if any(node.gpus for node in nodes) else 0.0
    if resources.cpus is not None:
        return Amount(resources.cpus, gpus)
    if gpus:
        return Amount(1, gpus)
    # Two workers to a node: on small models that beats one with every core, and more would multiply the memory.
    fewest_cpus = min((node.cpus for node in nodes if node.cpus), default=1)
    return Amount(max(1, fewest_cpus // 2), gpus)


def shared_amount(whole: Amount, nodes: Sequence[Amount], runs: int, runs_per_gpu: int) -> Amount:
    """A part of a GPU in place of a whole one, for runs that are too small to fill it and more than the GPUs."""
    total = total_of(nodes)
    runs_for_each_gpu = runs // total.gpus
    fed_by_its_cpus = total.cpus // (total.gpus * max(whole.cpus, _ROUNDING))
    most = max(min(runs_per_gpu, runs_for_each_gpu, fed_by_its_cpus), 1)
    sharing = next(count for count in _RUNS_SHARING_A_GPU if count <= most)
    return Amount(whole.cpus, 1 / sharing)


def share_of_device(per_worker: Amount, nodes: Sequence[Amount]) -> float:
    """The part of a GPU, or else of the largest node, that one worker holds."""
    if per_worker.gpus:
        return min(per_worker.gpus, 1)
    most_cpus = max(per_worker.cpus, _ROUNDING, *(node.cpus for node in nodes))
    return per_worker.cpus / most_cpus


def divide(nodes: Sequence[Amount], demands: Sequence[Demand]) -> list[int]:
    """How many workers each demand gets.

    First each gets its least, then the greedy ones their most, and then every other one worker. The rest go one by
    one to the demand with the most work for each worker, so that all would end together.
    """
    free = list(nodes)
    granted = [0] * len(demands)

    def grant(index: int) -> bool:
        """Give a demand one more worker, on the fullest node that has room."""
        wanted = demands[index].per_worker
        roomy = [place for place, node in enumerate(free) if node.holds(wanted)]
        if not roomy or granted[index] >= demands[index].most:
            return False
        place = min(roomy, key=lambda place: _size(free[place]))
        free[place] = Amount(free[place].cpus - wanted.cpus, free[place].gpus - wanted.gpus)
        granted[index] += 1
        return True

    largest_first = sorted(range(len(demands)), key=lambda index: _size(demands[index].per_worker), reverse=True)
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


def _size(amount: Amount) -> tuple[float, float]:
    return amount.gpus, amount.cpus


def _claim(demand: Demand, worker: int, is_timed: bool) -> float:
    """The strength of a demand's claim to its n-th worker. A running one keeps its device unless clearly outdone."""
    is_running = worker <= demand.held
    if not is_timed:
        return math.inf if is_running else (demand.waiting + 1) / worker
    load_s = (demand.remaining_s or 0) / worker
    if is_running:
        return _LEAD_TO_DISPLACE * load_s + demand.restart_s
    return load_s


def choose_schedule(asked: str, nodes: Sequence[Amount], needs: Sequence[Need]) -> str:
    """`streaming` or `staged`. Raises InputError if a need cannot fit."""
    for name, amount in needs:
        if not amount.fits_any(nodes):
            largest = max(nodes, key=_size)
            hint = "Lower its resources, or add a node that large."
            if amount.gpus and not largest.gpus:
                hint = "To run on the CPU, leave its resources.gpus unset, and use engine=transformers."
            raise InputError(f"{name} needs {amount} on one node, and the largest node has {largest}. {hint}")
    one_of_each = [Demand(name, amount, least=1, most=1) for name, amount in needs]
    all_fit = all(divide(nodes, one_of_each))
    if asked == "streaming" and not all_fit:
        listed = "; ".join(f"{name}: {amount}" for name, amount in needs)
        raise InputError(
            f"streaming needs room for all of these at once ({listed}), and the cluster has {total_of(nodes)}. "
            "Use cluster.schedule=staged."
        )
    if asked != "auto":
        return asked
    uses_gpus = any(amount.gpus for _, amount in needs)
    return "streaming" if all_fit and uses_gpus else "staged"
