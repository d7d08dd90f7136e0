_target_: trainers.full.FullTrainer
