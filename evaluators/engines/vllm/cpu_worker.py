"""A vLLM worker for a CPU. Once LoRA is on, vLLM would run experts on a Triton kernel, and its engine would die."""

import copy
from typing import Any
from unittest import mock

from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.oracle.unquantized import select_unquantized_moe_backend
from vllm.v1.worker.cpu_worker import CPUWorker


def _kernel_without_lora(moe_config: Any) -> Any:
    plain = copy.copy(moe_config)
    plain.is_lora_enabled = False
    return select_unquantized_moe_backend(plain)


class PlainExpertsWorker(CPUWorker):  # type: ignore[misc]
    """A CPU worker that runs MoE experts, which no adapter changes, on the kernel that vLLM uses without LoRA."""

    def load_model(self, *arguments: Any, **options: Any) -> None:
        with mock.patch.object(unquantized_fused_moe_method, "select_unquantized_moe_backend", _kernel_without_lora):
            super().load_model(*arguments, **options)
