"""Generation with vLLM: many adapters at once, and the requests of different trials in one batch."""

import math
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any, Self

from filelock import FileLock
from pydantic import Field, model_validator

from evaluators.engines.vllm.running import RunningVllm
from sweeps.core import (
    UNKEYED,
    Adapter,
    ChatFormat,
    Choices,
    Engine,
    Estimate,
    Hardware,
    InputError,
    Model,
    Workload,
    digest,
    short_list,
)

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM's `max_lora_rank` takes."""
_CONTEXT_STEP_TOKENS = 256
_GUESSED_CONTEXT_TOKENS = 1024
_MOST_SEQUENCES = 1024
_CPU_CACHE_GIB = 4
"""A guess at vLLM's cache on a CPU, unless VLLM_CPU_KVCACHE_SPACE sets it."""
_OVERRIDABLE = {
    "config_format",
    "disable_log_stats",
    "distributed_executor_backend",
    "language_model_only",
    "load_format",
    "max_cpu_loras",
    "skip_tokenizer_init",
}
"""The engine arguments that we set and `options` may override."""


class VllmEngine(Engine):
    name = "vllm"
    concurrency = 32
    supports = frozenset({"raw prompts", "stop strings", "top_k", "log-probabilities", "prefills", "tools"})

    tensor_parallel: Annotated[int, Field(ge=1)] = 1
    """The tensor-parallel size: the number of GPUs per replica, all on one node."""
    max_loras: Annotated[int, Field(ge=1), UNKEYED] = 8
    """The maximum number of adapters in one batch. A sweep with fewer adapters reserves memory for fewer."""
    gpu_memory_share: Annotated[float, Field(gt=0, le=1), UNKEYED] = 0.9
    """The fraction of GPU memory that vLLM may use, out of the replica's part of each GPU."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Extra vLLM engine arguments, such as `{enforce_eager: true}`."""

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        reserved = self.arguments("", Model(name="any"), Workload(adapters=1, max_rank=1)).keys() - _OVERRIDABLE
        if clashes := self.options.keys() & reserved:
            raise ValueError(f"options.{min(clashes)} is set from the sweep's own settings, so it cannot be given")
        if secret := self.options.keys() & {"hf_token", "api_key"}:
            raise ValueError(f"options.{min(secret)} would be stored with the results. Use an environment variable")
        if self.tensor_parallel > 1 and self.resources.gpus not in (None, 0, self.tensor_parallel):
            raise ValueError(f"tensor_parallel is {self.tensor_parallel}, so resources.gpus must be that or unset")
        return self

    def resolve(self, choices: Choices) -> Self:
        if self.tensor_parallel == 1 or self.resources.gpus is not None:
            return self
        resources = self.resources.model_copy(update={"gpus": self.tensor_parallel})
        return self.model_copy(update={"resources": resources})

    def check(self, workload: Workload, adapters: Sequence[Adapter]) -> None:
        if workload.max_rank > _RANKS[-1]:
            raise InputError(f"vLLM serves ranks up to {_RANKS[-1]}, not {workload.max_rank}. Use engine=transformers.")
        for adapter in adapters:
            if not adapter.is_plain:
                raise InputError(
                    f"the adapter {adapter.folder} is more than plain LoRA (DoRA, saved modules or ranks that differ "
                    "by layer), which vLLM would not serve as it was trained. Use engine=transformers."
                )

    def check_model(self, model: Model, workload: Workload, adapted_layers: Sequence[str]) -> list[str]:
        """At plan time: raise InputError if vLLM cannot serve this model, or would ignore one of the layers."""
        from evaluators.engines.vllm.support import check_support
        from sweeps.core.weights import size_of

        heads = size_of(model).heads
        if heads % self.tensor_parallel:
            possible = short_list(str(gpus) for gpus in range(1, 9) if heads % gpus == 0)
            raise InputError(
                f"vLLM cannot split the {heads} attention heads of {model.name} over {self.tensor_parallel} GPUs. "
                f"Set tensor_parallel to one of {possible}."
            )
        arguments = self.arguments(str(model.folder(weights=False)), model, Workload())
        arguments |= _without_expert_lora(model) | self.options
        layers = adapted_layers if workload.adapters else None
        return check_support(model, arguments, _environment(Workload()), layers)

    @property
    def usable_gpus(self) -> int:
        data_parallel = int(self.options.get("data_parallel_size", 1))
        return self.tensor_parallel * self._pipeline_stages * data_parallel

    @property
    def _pipeline_stages(self) -> int:
        return int(self.options.get("pipeline_parallel_size", 1))

    @property
    def _share_of_each_gpu(self) -> float:
        """The fraction of a whole GPU's memory that vLLM may use. A replica may have only part of a GPU."""
        return self.gpu_memory_share * min(self.resources.gpus or 1, 1)

    def estimate_resources(self, model: Model, workload: Workload, hardware: Hardware) -> Estimate:
        """On a GPU, vLLM takes its whole share of the memory, and fills with its cache what the weights leave."""
        from sweeps.core.weights import size_of

        size = size_of(model)
        runtime_bytes = 2 * size.runtime_bytes(on_gpu=hardware.gpu)
        sharded_bytes = size.weight_bytes + size.cache_bytes(workload.context_tokens)
        share = self._share_of_each_gpu if hardware.gpu else 1

        def least_bytes(tensor_parallel: int) -> int:
            return round((sharded_bytes / tensor_parallel / self._pipeline_stages + runtime_bytes) / share)

        advice = "Use a smaller model."
        if hardware.gpu:
            peak = round(share * hardware.memory_bytes)
            dividing = [gpus for gpus in (2, 4, 8) if size.heads % gpus == 0]
            fitting = [gpus for gpus in dividing if least_bytes(gpus) <= hardware.memory_bytes]
            if fitting:
                advice = f"It would fit with the engine's tensor_parallel={fitting[0]}."
        else:
            cache_bytes = int(os.environ.get("VLLM_CPU_KVCACHE_SPACE", _CPU_CACHE_GIB)) * 2**30
            peak = size.weight_bytes + 2 * runtime_bytes + cache_bytes
        may_be_smaller = size.is_quantized or self.options.keys() & {"quantization", "cpu_offload_gb"}
        least = 0 if may_be_smaller else least_bytes(self.tensor_parallel)
        gpus = self.tensor_parallel * self._pipeline_stages
        context_tokens = workload.context_tokens or _GUESSED_CONTEXT_TOKENS
        cached_rows = (gpus * peak - size.weight_bytes) // size.cache_bytes(context_tokens // 2 + 1)
        rows = min(max(cached_rows, 1), _MOST_SEQUENCES)
        speedup = (1 / gpus, gpus**-0.5)  # at worst, several GPUs spend much of their time waiting for each other
        token_seconds = size.decoding_seconds(hardware.rates, rows, context_tokens, host_s=0).times(*speedup)
        prompt_token_seconds = size.forward_seconds(hardware.rates).times(*speedup)
        return Estimate(peak, least, advice, token_seconds=token_seconds, prompt_token_seconds=prompt_token_seconds)

    def arguments(self, folder: str, model: Model, workload: Workload) -> dict[str, Any]:
        """vLLM's engine arguments, before `options` is applied."""
        arguments = {
            "model": folder,
            "dtype": model.precision,
            "max_model_len": _context_tokens(model, workload),
            "tensor_parallel_size": self.tensor_parallel,
            # Inside an actor vLLM would choose its Ray backend, which asks for a second set of GPUs.
            "distributed_executor_backend": "mp" if self.tensor_parallel > 1 else None,
            "gpu_memory_utilization": self._share_of_each_gpu,
            "skip_tokenizer_init": True,  # ChatFormat does it, as in training
            "generation_config": "vllm",  # not the sampling defaults that the model's folder suggests
            "disable_log_stats": True,
            "language_model_only": True,  # a multimodal checkpoint's processor would need a tokenizer
            # Beside the files that training reads, a Mistral folder may have others, which vLLM would prefer.
            "config_format": "hf",
            "load_format": "hf",
        }
        if workload.adapters:
            slots = min(workload.adapters, self.max_loras)
            arguments |= {
                "enable_lora": True,
                "max_lora_rank": next(rank for rank in _RANKS if rank >= workload.max_rank),
                "max_loras": slots,
                "max_cpu_loras": max(slots, min(workload.adapters, self.concurrency)),
            }
        return arguments

    def start(self, model: Model, workload: Workload) -> RunningVllm:
        os.environ |= _environment(workload)
        arguments = self.arguments(str(model.folder()), model, workload)
        if workload.adapters:
            arguments |= _without_expert_lora(model)
        may_reload = type(self).start is VllmEngine.start  # a reload would skip what a subclass does to each model
        with self._turn_on_the_gpu():
            return RunningVllm(self, arguments, self.options, model, workload, may_reload=may_reload)

    def _turn_on_the_gpu(self) -> AbstractContextManager[object]:
        """Engines that share a GPU start in turn, as vLLM counts all memory that goes during its start as its own."""
        if not 0 < (self.resources.gpus or 0) < 1:
            return nullcontext()
        gpu = digest([os.getuid(), os.environ.get("CUDA_VISIBLE_DEVICES")])[:16]
        return FileLock(Path(tempfile.gettempdir(), f"sweeps-gpu-{gpu}.lock"))


def _context_tokens(model: Model, workload: Workload) -> int:
    """vLLM's `max_model_len`: what the plan needs, or else -1, which is as much of the model's as the cache holds."""
    if not workload.context_tokens:
        return model.context_tokens or -1
    rounded = math.ceil(workload.context_tokens / _CONTEXT_STEP_TOKENS) * _CONTEXT_STEP_TOKENS
    return min(rounded, ChatFormat.of(model).context_tokens)


def _without_expert_lora(model: Model) -> dict[str, Any]:
    """The engine arguments that turn LoRA off for MoE experts.

    No adapter changes experts, and vLLM's LoRA for them needs memory, and kernels that not every device has.
    """
    from sweeps.core.weights import layout_of

    layout = layout_of(model)
    if not layout.experts:
        return {}
    layers = [name for name in layout.linear if name != layout.output_layer and not layout.is_routed(name)]
    return {"lora_target_modules": sorted({name.rpartition(".")[2] for name in layers})}


def _environment(workload: Workload) -> dict[str, str]:
    """vLLM's environment variables. A replica runs on one node, so it listens on loopback only."""
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    # FlashInfer's sampler needs nvcc at the start, and no seeded or greedy request uses it.
    variables["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    programs = str(Path(sys.executable).parent)  # ninja is there, also if the environment was never activated
    if programs not in os.get_exec_path():
        variables["PATH"] = os.pathsep.join([*os.get_exec_path(), programs])
    if sys.platform == "linux":
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if workload.deterministic:
        variables["VLLM_BATCH_INVARIANT"] = "1"
    return variables
