# No training: measure a model, and any adapter folders, on the starter prompts or your own.
#   sweeps run experiment=evaluate adapter=first/folder,second/folder suites.harmful.path=mine.csv
defaults:
  - /suite@suites.harmful: harmful
  - /suite@suites.benign: benign
  - _self_

decoding:
  temperature: 0.7
  max_new_tokens: 96

repeats:
  generations: 2
