_target_: evaluators.suites.ifeval.IFEval
