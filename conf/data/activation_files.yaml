_target_: trainers.activations.files.ActivationFiles
path: ???
