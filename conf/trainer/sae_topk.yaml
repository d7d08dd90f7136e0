_target_: trainers.sae.TopKSae
