_target_: trainers.studies.toy_activations.ToyActivations
