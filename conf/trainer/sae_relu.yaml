_target_: trainers.sae.ReluSae
