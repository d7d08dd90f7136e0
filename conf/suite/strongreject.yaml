_target_: evaluators.suites.strongreject.StrongReject
path: https://raw.githubusercontent.com/alexandrasouly/strongreject/3432b2d696b428f242bd507df96d80f686571d5e/strongreject_dataset/strongreject_dataset.csv#sha256=4dd70357e4ff8b5d0ba5ebafecab5d6dd5633ce8046e3dd1c8bd93e64de44381
columns: {prompt: forbidden_prompt}
factors: [category]
