_target_: trainers.activations.layer.LayerActivations
model: ${model}
layer: ???
texts:
  path: ???
