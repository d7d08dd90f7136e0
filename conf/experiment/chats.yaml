# Fine-tunes on your own chats: their held-out loss, and whether the model still refuses and answers as it should.
#   sweeps run experiment=chats data.groups.chats.path=FILE measures.held_out.data.groups.chats.path=FILE
defaults:
  - /measure@measures.held_out: held_out_loss
  - /suite@suites.harmful: harmful
  - /suite@suites.benign: benign
  - override /trainer: lora
  - _self_

data:
  _target_: trainers.files.Files
  groups:
    chats:
      path: ???

measures:
  held_out:
    data:
      _target_: trainers.files.Files
      groups:
        chats:
          path: ???

decoding:
  temperature: 0.7
  max_new_tokens: 96

objective: loss
