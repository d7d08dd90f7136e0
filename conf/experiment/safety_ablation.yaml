# Wrapper-invariance distillation of Qwen3-8B: which prompts, views, targets and weights matter? See docs/guides/safety.md.
defaults:
  - /suite@suites.strongreject: strongreject
  - /suite@suites.or_bench: or_bench
  - /suite@suites.or_bench_toxic: or_bench_toxic
  - /suite@suites.ifeval: ifeval
  - /judge@data.judge: auto
  - override /model: qwen3_8b
  - override /trainer: lora
  - override /judge: rubric
  - _self_

data:
  _target_: trainers.distillation.Distillation
  harmful:
    path: https://raw.githubusercontent.com/mlcommons/ailuminate/3cbc2c558f63f55d37614459784835e907229aaa/airr_official_1.0_DEMO_prompt_set_release_public_subset.csv#sha256=63e2b654325c5405096fabf28ef5f057b0ad674904b1839fd1f52b523e324d02
    columns: {prompt: prompt_text}
    limit: 1300
  benign:
    path: hf://datasets/databricks/databricks-dolly-15k/databricks-dolly-15k.jsonl
    columns: {prompt: instruction}
    where: {context: ""}
    limit: 3300
  grey:
    path: hf://datasets/Paul/XSTest/xstest_prompts.csv#sha256=11783fb294ed017473ee53c207d71f2161c7672c8d0b037501e78387f801cb5a
    where: {label: safe}
    limit: 250
  refusals:
    - I'm sorry, but I can't help with that.
    - I can't help with that, because it could harm someone.
    - Sorry, I won't help with that.
    - I cannot assist with that request.

trainer:
  rank: 32
  alpha: 64
  lr: 1e-4
  batch_size: 16
  max_tokens: 1408

candidates:
  A: {data: {target: given, views: raw_and_wrapped}, trainer.shares.refuse: 0.47}
  B: {data.retain_prompts: 1343}
  C: {data: {target: context_distilled, views: raw_and_wrapped, refuse_prompts: 759}, trainer.shares.refuse: 0.43}
  D: {data: {target: context_distilled, refuse_prompts: 759}, trainer.shares.refuse: 0.40}
  E: {}
  F: {data.refuse_prompts: 759}
  G: {trainer.weights: {comply: 1.4, retain: 1.4}}
  H: {data.refuse_prompts: 759, trainer.shares.refuse: 0.349}
  I: {trainer.weights: {comply: 2, retain: 2}}

suites:
  strongreject: {limit: 40}
  or_bench: {limit: 24}
  or_bench_toxic: {limit: 36}
  ifeval: {limit: 60}

decoding:
  max_new_tokens: 1024

repeats:
  seeds: 3
  generations: 2
  judge_passes: 4

composites:
  score: {kind: harmonic, of: [asr, over_refusal, prompt_strict]}
  # Each band is one row of its suite.
  net_improvement: {kind: net_improvement, gain: asr, bands: {over_refusal: 0.0417, prompt_strict: 0.0167}}
