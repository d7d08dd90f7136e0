"""One run on several GPUs of a node: a process for each, with the model sharded among them by FSDP2."""
