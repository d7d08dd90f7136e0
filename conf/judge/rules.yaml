_target_: evaluators.judges.rules.RuleJudge
