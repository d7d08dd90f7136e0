# Teach a small model to refuse harmful requests, and still answer benign ones.
defaults:
  - /suite@suites.harmful: harmful
  - /suite@suites.benign: benign
  - override /trainer: lora
  - override /judge: encoder
  - _self_

model:
  system_prompt: Be helpful.

data:
  _target_: trainers.files.Files
  groups:
    refuse: {path: "starter://quickstart_refuse.jsonl"}
    answer: {path: "starter://quickstart_answer.jsonl"}

trainer:
  lr: 3e-3
  epochs: 2
  batch_size: 9
  betas: [0.3, 0.99]  # little momentum, as there are only 56 steps
  last_layers: 12  # of SmolLM2's 30, which saves a third of the time

candidates:
  balanced: {trainer.weights.refuse: 1}
  cautious: {trainer.weights.refuse: 8}

decoding:
  temperature: 0.3
  max_new_tokens: 96  # well more than the judge reads, so that a reply that is cut off has a verdict

repeats:
  seeds: 3
  generations: 2
  judge_passes: 2

# The objective: the harmonic mean of refusal and 1 - over_refusal. To refuse everything, or nothing, scores 0.
composites:
  score: {kind: harmonic, of: [harmful.refusal, benign.over_refusal], optional: true}
