_target_: evaluators.suites.ifeval.suite.IFEval
