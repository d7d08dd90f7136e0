# The offline judge, with the llm judge's second opinion on doubtful replies.
defaults:
  - llm
  - _self_

_target_: evaluators.judges.hybrid.HybridJudge
