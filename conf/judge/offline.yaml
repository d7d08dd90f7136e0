_target_: evaluators.judges.offline.OfflineJudge
