_target_: evaluators.suites.custom.CustomSuite
path: ???
