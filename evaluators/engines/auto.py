"""Automatic choice between the vLLM and transformers engines."""

from typing import Any

from sweeps.core import Choices, Engine, Model, RunningEngine, UnitError, Workload


class AutoEngine(Engine):
    """Uses vLLM if it is installed and there is a GPU, otherwise transformers. A results folder keeps its choice."""

    vllm: Engine
    """The engine to use if vLLM and a GPU are available."""
    transformers: Engine
    """The engine to use otherwise."""

    def resolve(self, choices: Choices) -> Any:
        def decide() -> str:
            return "vllm" if choices.hardware.gpu and choices.hardware.vllm else "transformers"

        chosen = self.vllm if choices.once("engine", decide) == "vllm" else self.transformers
        resources = chosen.resources.model_copy(update=self.resources.model_dump(exclude_none=True))
        return type(chosen).model_validate(dict(chosen) | {"resources": resources}).resolve(choices)

    def start(self, model: Model, workload: Workload) -> RunningEngine:
        raise UnitError("engine=auto cannot be started itself. Start the engine that resolve() returns.")
