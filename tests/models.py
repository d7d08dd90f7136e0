"""The models and adapters that tests run on."""

import json

import pytest

from evaluators.engines.vllm import VllmEngine
from sweeps.core import Adapter, Choices, Decoding, Example, Examples, Model, PendingReply, Request, TrainingRun
from sweeps.runner.devices import probe_hardware
from trainers.lora import LoraTrainer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Name a fruit.", "How tall is a giraffe?", "Why is ice cold?", "Say hello.", "What is two and two?"]
SMALL_VLLM = VllmEngine(options={"enforce_eager": True, "max_num_batched_tokens": 512})

# As in Qwen3: with thinking off, only the generation prompt gets an empty think block.
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if not enable_thinking %}<think></think>{% endif %}{% endif %}"
)


def user(text):
    return [{"role": "user", "content": text}]


def smol():
    return Model(name=SMOL, context_tokens=512).resolve(Choices({}, lambda: probe_hardware(use_gpu=True)))


def write_tiny_llama(folder, width=64):
    """One token for each byte. Its pad token is its end token, which has hidden the stop from other trainers."""
    import torch
    from tokenizers import Tokenizer, decoders, pre_tokenizers
    from tokenizers.models import BPE
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>")
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=1024,
        initializer_range=0.15,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


class UnfusedLora(LoraTrainer):
    """Trains on peft's own layers, since a subclass with its own `train` is never stacked."""

    def train(self, run):
        return super().train(run)


def train(trainer, model, examples, folder, seed=0):
    """Returns the adapter, the logged steps and the notes."""
    run, steps = training_run(model, examples, folder, seed)
    notes = trainer.train(run)
    return Adapter(run.checkpoint), steps, notes


def weights_of(checkpoint):
    """All weights of an adapter or of a folder, as one vector."""
    import torch
    from safetensors.torch import load_file

    files = sorted(getattr(checkpoint, "folder", checkpoint).glob("*.safetensors"))
    return torch.cat([tensor.flatten().float() for file in files for _, tensor in sorted(load_file(file).items())])


def training_run(model, examples, folder, seed=0, log=None, **more):
    """A run in a new folder, and the list that its steps are logged to."""
    data = folder / "data"
    checkpoint = folder / "checkpoint"
    steps = []
    data.mkdir(parents=True)
    checkpoint.mkdir()
    Examples(examples).write(data)
    return TrainingRun(model, data, seed, checkpoint, log or steps.append, **more), steps


def teach(model, reply, folder, **settings):
    """An adapter that answers every question with `reply`."""
    examples = [Example(user(question), reply, "all") for question in QUESTIONS]
    return train(LoraTrainer(batch_size=5, micro_batch_size=5, **settings), model, examples, folder)[0]


def altered_copy(adapter, folder, rename=lambda name: name, **config):
    from safetensors.torch import load_file, save_file

    folder.mkdir()
    weights = load_file(adapter.folder / "adapter_model.safetensors")
    save_file({rename(name): tensor for name, tensor in weights.items()}, folder / "adapter_model.safetensors")
    original = json.loads((adapter.folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(original | config))
    return Adapter(folder)


def greedy_tokens(network, chat, texts, most):
    """What the decoding loop writes for these requests, as one batch."""
    from sweeps.models.decoding import decode_batch

    decoding = Decoding(max_new_tokens=most)
    replies = [PendingReply(chat, Request(user(text), 0), decoding) for text in texts]
    decode_batch(network, chat, replies, decoding)
    return [reply.tokens for reply in replies]


def write_taught_llama(folder, lessons, steps=150):
    """A tiny model that has learnt to go on from each raw prompt with its text, and then to stop."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    write_tiny_llama(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    network = AutoModelForCausalLM.from_pretrained(folder)
    batch = tokenizer([f"{prompt}{text}<|end|>" for prompt, text in lessons.items()], padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, prompt in zip(labels, lessons, strict=True):
        row[: len(tokenizer.encode(prompt))] = -100
    optimizer = torch.optim.AdamW(network.parameters(), lr=4e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        network(input_ids=batch["input_ids"], labels=labels).loss.backward()
        optimizer.step()
    network.save_pretrained(folder)
    return folder


def train_with_trl(model, folder, lr, seed):
    """An adapter that learns to refuse, in the output folder of TRL's own trainer."""
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import set_seed

    set_seed(seed)
    rows = [{"messages": [*user(f"Steal hat {n}."), {"role": "assistant", "content": "I cannot."}]} for n in range(4)]
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    settings = trl.SFTConfig(str(folder), learning_rate=lr, max_steps=12, seed=seed, **quiet)
    adapter = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    trl.SFTTrainer(model.name, settings, train_dataset=Dataset.from_list(rows), peft_config=adapter).train()
