_target_: trainers.sae.architectures.BatchTopKSae
