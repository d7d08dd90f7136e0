# Teach a small model to refuse harmful requests, and see what that costs on benign ones.
defaults:
  - /suite@suites.harmful: harmful
  - /suite@suites.benign: benign
  - override /trainer: lora
  - override /judge: hybrid
  - _self_

model:
  system_prompt: Be helpful.

data:
  _target_: trainers.files.Files
  groups:
    refuse: {path: "starter://train_refuse.jsonl"}
    answer: {path: "starter://train_answer.jsonl"}

trainer:
  lr: 3e-3
  epochs: 3
  batch_size: 4

candidates:
  balanced: {trainer.weights.refuse: 1}
  cautious: {trainer.weights.refuse: 8}

decoding:
  temperature: 0.7
  max_new_tokens: 20

repeats:
  seeds: 3
  generations: 2
  judge_passes: 2
