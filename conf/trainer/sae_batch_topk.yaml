_target_: trainers.sae.BatchTopKSae
