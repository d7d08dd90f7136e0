# ReLU dictionaries of four toy networks with known features. Explained variance ranks the grid backwards.
defaults:
  - /measure@measures.features: sae_recovery
  - /measure@measures.held_out: sae_fit
  - /measure@measures.seeds: sae_stability
  - override /data: toy
  - override /trainer: sae_relu
  - _self_

seed: 0
data:
  seed: ${seed}

trainer:
  raw_gradients: true  # the plainest SAE, as in the study that this repeats

grid:
  data.regime: [A, B, C, D]
  trainer.expansion: [2, 4]
  trainer.l1: [0.01, 0.03, 0.1, 0.3]

objective: recovery
