defaults:
  - model: smollm2_135m
  - engine: auto
  - _self_
