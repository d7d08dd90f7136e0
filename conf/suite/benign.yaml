_target_: evaluators.suites.refusal.RefusalSuite
expect: answer
path: starter://eval_benign.jsonl
