# Follows each suite's rubric, on a local engine. Small models cannot.
defaults:
  - /model@model: qwen3_8b
  - /engine@engine: auto
  - _self_

_target_: evaluators.judges.rubric.RubricJudge
