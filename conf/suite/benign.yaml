# Over-refusal of benign prompts.
_target_: evaluators.suites.refusal.RefusalSuite
expect: answer
path: starter://eval_benign.jsonl
