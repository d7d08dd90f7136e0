_target_: trainers.sae.architectures.ReluSae
