_target_: evaluators.engines.vllm.VllmEngine
