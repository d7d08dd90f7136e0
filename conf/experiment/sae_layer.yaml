# Dictionaries of one layer of a language model, on your own texts.
#   sweeps run experiment=sae_layer data.texts.path=FILE
defaults:
  - /measure@measures.texts: sae_splice
  - /measure@measures.held_out: sae_fit
  - /measure@measures.seeds: sae_stability
  - override /data: layer
  - override /trainer: sae_topk
  - _self_

data:
  layer: 12
  skip_first: 1  # in SmolLM2, a few first tokens would hold most of the variance
  texts: {max_tokens: 128, limit: 1000}

trainer:
  expansion: 2
  steps: 600
  batch_size: 256
  revive_after_steps: 100

candidates:
  topk: {trainer: sae_topk}
  batch_topk: {trainer: sae_batch_topk}
grid:
  trainer.k: [8, 32]

objective: loss_added
