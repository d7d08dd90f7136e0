"""When a running vLLM can take the weights of another checkpoint in place of its own."""

from dataclasses import replace
from typing import Any

from sweeps.core import Model, Workload, digest
from sweeps.models.model import tokenizer_digest

RELOADED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5", "gemma3", "gemma3_text", "gpt2")
"""The model types whose reload is tested. A faulty one raises nothing: on a CPU, experts then give nonsense."""


def all_but_weights(model: Model, workload: Workload) -> str:
    """A digest of all that an engine is built from, but for the values of its weights.

    It has the tensors' names, since vLLM keeps the earlier value of any that a checkpoint lacks.
    """
    from safetensors import safe_open

    tensors = {}
    for path in model.folder().glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                header = file.get_slice(name)
                tensors[name] = [header.get_dtype(), header.get_shape()]
    settings = model.model_dump(exclude={"name", "revision"})
    sized_for = vars(replace(workload, spent=0, adapted_layers=()))
    return digest([settings, sized_for, tokenizer_digest(model), sorted(tensors.items())])


def reloads_cleanly(config: Any) -> bool:
    """Whether an engine with this `VllmConfig` keeps nothing of its weights where a reload would not reach."""
    offload = config.offload_config
    obstacles = [
        config.model_config.hf_config.model_type not in RELOADED_FAMILIES,
        config.model_config.model_impl not in ("auto", "vllm"),
        config.model_config.quantization,
        config.model_config.word_embeddings_untied_by_checkpoint,  # vLLM has tied them or not by their values
        config.speculative_config,
        config.kv_transfer_config,
        offload.uva.cpu_offload_gb,
        offload.prefetch.offload_group_size,
    ]
    return not any(obstacles)
