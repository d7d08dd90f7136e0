_target_: trainers.sae.architectures.TopKSae
