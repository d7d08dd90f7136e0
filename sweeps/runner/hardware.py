"""What this process's machine offers."""

import os
from importlib.util import find_spec
from pathlib import Path

from sweeps.core import Hardware

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def probe_hardware(*, use_gpu: bool) -> Hardware:
    import torch

    gpu = use_gpu and torch.cuda.is_available()
    # Emulated bfloat16 does not count: on a CPU with AVX2 alone, it is over 100 times slower than float32.
    bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False) if gpu else torch.cpu._is_avx512_bf16_supported()
    memory = torch.cuda.get_device_properties(0).total_memory if gpu else _main_memory_bytes()
    return Hardware(gpu=gpu, bfloat16=bool(bfloat16), vllm=find_spec("vllm") is not None, memory_bytes=memory)


def _main_memory_bytes() -> int:
    """A container may have less than its machine."""
    limits = [file.read_text().strip() for file in _CONTAINER_LIMITS if file.is_file()]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *map(int, filter(str.isdecimal, limits))])
