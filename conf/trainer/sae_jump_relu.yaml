_target_: trainers.sae.JumpReluSae
