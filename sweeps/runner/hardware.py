"""What this process's machine offers."""

from importlib.util import find_spec

from sweeps.core import Hardware


def probe_hardware(*, use_gpu: bool) -> Hardware:
    import torch

    gpu = use_gpu and torch.cuda.is_available()
    # Emulated bfloat16 does not count: on a CPU with AVX2 alone, it is over 100 times slower than float32.
    bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False) if gpu else torch.cpu._is_avx512_bf16_supported()
    return Hardware(gpu=gpu, bfloat16=bool(bfloat16), vllm=find_spec("vllm") is not None)
