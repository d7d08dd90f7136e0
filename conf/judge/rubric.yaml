# Follows each suite's rubric, on a local engine. A small model is a poor judge: docs/evidence/judges.md has an audit.
defaults:
  - /model@model: qwen3_8b
  - /engine@engine: auto
  - _self_

_target_: evaluators.judges.rubric.RubricJudge
