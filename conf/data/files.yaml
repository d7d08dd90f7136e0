_target_: trainers.files.Files
