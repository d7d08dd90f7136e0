# Does training on shorter answers make a small model brief?
defaults:
  - override /model: smollm2_135m  # or set model.name to any chat model
  - _self_

model:
  system_prompt: Be helpful.

data:
  _target_: trainers.files.Files
  groups:
    answers: {path: data/train.jsonl}  # with the columns prompt and response

trainer:
  _target_: my_trainer.Shortening  # `sweeps list trainer=lora` shows the settings that it inherits
  lr: 3e-3
  epochs: 2
  batch_size: 4

suites:
  questions:
    _target_: my_suite.Brevity
    path: data/eval.jsonl

grid:
  trainer.most_words: [4, 16]

decoding:
  temperature: 0.7
  max_new_tokens: 24

repeats:
  seeds: 3
