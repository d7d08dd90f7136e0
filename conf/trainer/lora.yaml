_target_: trainers.lora.LoraTrainer
