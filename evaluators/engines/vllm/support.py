"""Checks before training that vLLM can serve the fine-tuned model.

`check_support` runs this file as a program, which builds vLLM's model without weights. vLLM's workers import it too.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sweeps.core import InputError, Model, first_line, short_list
from sweeps.primitives.runtime import scratch_folder
from sweeps.primitives.secrets import HUB_VARIABLES, child_environment

_TIMEOUT_S = 600
_IN_ONE_PROCESS = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "distributed_executor_backend": None,
    "enforce_eager": True,
    "enable_lora": True,
}


@dataclass
class Support:
    """What vLLM supports for a model. A field is None if the probe failed before it was known."""

    serves: bool | None = None
    has_lora: bool | None = None
    ignored_layers: list[str] | None = None
    failure: str = ""


def check_support(
    model: Model, arguments: dict[str, Any], environment: dict[str, str], adapted_layers: Sequence[str] | None
) -> list[str]:
    """Raise InputError if vLLM cannot serve the model or its adapters. Returns a note if the probe could not tell.

    `adapted_layers` is None if there is no adapter.
    """
    from sweeps.core.weights import layout_of

    layout = layout_of(model)
    layers = [layout.published_name(layer) for layer in layout.linear]
    request = {"arguments": arguments | _IN_ONE_PROCESS, "layers": layers}
    support = _run_probe(json.dumps(request), tuple(environment.items()))
    if support.serves is False:
        raise InputError(f"vLLM does not support the architecture of {model.name}. Use engine=transformers.")
    if adapted_layers is None:
        if support.serves:
            return []
        return [f"vLLM could not say whether it serves {model.name}: {support.failure}"]
    if support.has_lora is False:
        raise InputError(
            f"vLLM serves no adapters for the architecture of {model.name}. Use engine=transformers, "
            "or for an adapter that is trained here, trainer.merge=true."
        )
    if support.ignored_layers is None:
        return [
            f"vLLM could not say whether it applies adapters to {model.name}: {support.failure} That is checked when "
            "it serves the first."
        ]
    ignored = [layer for layer in adapted_layers if layout.published_name(layer) in support.ignored_layers]
    if ignored:
        raise InputError(
            f"vLLM would not apply an adapter to {short_list(ignored)} of {model.name}. Use engine=transformers, or "
            "for an adapter that is trained here, trainer.merge=true or other trainer.target_modules."
        )
    return []


@cache
def _run_probe(request: str, environment: tuple[tuple[str, str], ...]) -> Support:
    """Run the probe in a subprocess, since vLLM logs to stdout and may allocate a GPU."""
    if find_spec("vllm") is None:
        return Support(failure="it is not installed on this machine.")
    with scratch_folder() as scratch:
        result_file = Path(scratch, "answer.json")
        command = [sys.executable, "-P", "-m", __name__, str(result_file)]
        env = child_environment(HUB_VARIABLES) | dict(environment)
        try:
            done = subprocess.run(command, input=request, env=env, capture_output=True, text=True, timeout=_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return Support(failure=f"it gave no answer in {_TIMEOUT_S} s.")
        if not result_file.exists():
            return Support(failure=f"its process ended with status {done.returncode}.")
        return Support(**json.loads(result_file.read_bytes()))


class WorkerExtension:
    """Methods that vLLM adds to its workers, to be called by `collective_rpc`."""

    def ignored_lora_layers(self: Any, layers: Sequence[str]) -> list[str]:
        return ignored_layers(self.get_model(), layers)

    def reload_checkpoint(self: Any, folder: str) -> None:
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        self.reload_weights(weights_path=folder)
        # vLLM passes over an output layer that is tied, which on a CPU multiplies by a packed copy of its weight.
        for module in self.get_model().modules():
            if isinstance(module, ParallelLMHead):
                module.quant_method.process_weights_after_loading(module)

    def apply_output_layer_lora(self: Any, applied: bool) -> None:
        """vLLM's LoRA on the output layer expects one row for each request, and fails on a prompt's many."""
        for wrapper in self.get_model().lora_manager.punica_wrapper_mapping.values():
            vars(wrapper).pop("add_lora_logits", None)
            if not applied:
                wrapper.add_lora_logits = lambda *_, **__: None


def ignored_layers(network: Any, layers: Sequence[str]) -> list[str]:
    """The layers whose LoRA weights a vLLM model would not apply. vLLM loads most such weights without a warning."""
    from vllm.lora.utils import parse_fine_tuned_lora_name

    manager = network.lora_manager
    lora_modules = set(manager.modules).union(*manager.packed_modules.values())
    mapper = getattr(network, "hf_to_vllm_mapper", None)
    renames = mapper.get_rename_mapper() if mapper else None
    ignored = []
    for layer in layers:
        try:
            module, _ = parse_fine_tuned_lora_name(f"base_model.model.{layer}.lora_A.weight", renames)
        except ValueError:
            module = None
        if module not in lora_modules:
            ignored.append(layer)
    return ignored


def probe(arguments: dict[str, Any], layers: Sequence[str], scratch: Path) -> Support:
    """Find out whether vLLM has the model's architecture, supports LoRA for it, and ignores any of `layers`."""
    support = Support()
    try:
        from vllm import EngineArgs
        from vllm.model_executor.model_loader.utils import get_model_cls
        from vllm.model_executor.models.interfaces import supports_lora

        engine_args = EngineArgs(**arguments)
        try:
            model_config = engine_args.create_model_config()
        except ValueError as error:
            if "are not supported for now" in str(error):
                return Support(serves=False)
            raise
        support.serves = True
        support.has_lora = bool(supports_lora(get_model_cls(model_config)))
        if support.has_lora:
            support.ignored_layers = ignored_layers(_meta_model(engine_args.create_engine_config(), scratch), layers)
    except Exception as error:  # as on a machine that has vLLM and no device for it
        support.failure = first_line(error)
    return support


def _meta_model(config: Any, scratch: Path) -> Any:
    """vLLM's model with its LoRA layers, on the meta device and so without weights."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.model_executor.model_loader.utils import initialize_model

    torch.set_default_dtype(config.model_config.dtype)
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, (scratch / "rendezvous").as_uri(), local_rank=0, backend="gloo")
        initialize_model_parallel()
        with torch.device("meta") as device:
            network = initialize_model(config)
            return WorkerLoRAManager(config, device, network.embedding_modules).create_lora_manager(network, config)


def _main() -> None:
    """Read what to probe from stdin, and write the answer to the file that the command names."""
    request = json.load(sys.stdin)
    result_file = Path(sys.argv[1])
    support = probe(request["arguments"], request["layers"], result_file.parent)
    result_file.write_text(json.dumps(asdict(support)))


if __name__ == "__main__":
    _main()
