defaults:
  - vllm@vllm
  - transformers@transformers
  - _self_

_target_: evaluators.engines.auto.AutoEngine
