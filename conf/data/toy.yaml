_target_: trainers.activations.toy.ToyActivations
