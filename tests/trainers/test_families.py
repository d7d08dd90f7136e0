"""Each family of models against transformers and peft as they come."""

import json
import re
from contextlib import closing

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from evaluators.engines.transformers import TransformersEngine
from sweeps.core import ChatFormat, Example, Examples, InputError, Workload, derive_seed
from sweeps.core.weights import completion_losses, load_network
from tests import families
from tests.families import ALL_TAUGHT, FAMILIES, MIXTURES, MULTIMODAL, TAUGHT, plain_class, replies
from tests.models import QUESTIONS, greedy_tokens, train, user
from trainers.full import FullTrainer
from trainers.lora import LoraTrainer

EXAMPLES = [Example(user(question), TAUGHT, "all") for question in QUESTIONS]
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    written = {}

    def model_of(name):
        if name not in written:
            written[name] = families.write_family(name, tmp_path_factory.mktemp(name))
        return written[name]

    return model_of


def plain_network(name, model):
    return plain_class(name).from_pretrained(model.name, attn_implementation="eager")


def plain_reply(network, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(user(QUESTIONS[0]), add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(network.generate(input_ids=torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :])


def modules_of(adapter):
    return {key.partition(".lora_")[0] for key in load_file(adapter.folder / "adapter_model.safetensors")}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_is_that_of_transformers_on_each_example_alone(name, model_of):
    plain = plain_network(name, model_of(name))
    pairs = [(list(range(5, 30)), [10, 257]), ([3], [4, 5, 6, 7, 8, 9, 10, 257]), ([9, 9], [257])]
    expected = [
        plain(input_ids=torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss.item()
        for prompt, reply in pairs
    ]
    assert completion_losses(load_network(model_of(name)), pairs).tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_batch_gets_what_generate_gives_for_each_prompt_alone(name, model_of):
    plain = plain_network(name, model_of(name))
    chat = ChatFormat.of(model_of(name))
    texts = [*QUESTIONS[:3], QUESTIONS[1], "?"]
    prompts = [chat.prompt(user(text)) for text in texts]
    options = {"max_new_tokens": 6, "eos_token_id": [families.END_OF_TURN, families.END_OF_TEXT]}
    alone = [plain.generate(input_ids=torch.tensor([prompt]), **options)[0, len(prompt) :] for prompt in prompts]
    together = greedy_tokens(load_network(model_of(name)), chat, texts, 6)
    assert together == [tokens.tolist() for tokens in alone]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_the_adapter_gives_what_it_was_taught_in_the_engine_and_in_plain_peft(name, model_of, tmp_path):
    model = model_of(name)
    adapter = families.teach(model, tmp_path)
    with closing(TransformersEngine().start(model, Workload())) as engine:
        assert TAUGHT not in replies(engine)
        assert replies(engine, adapter) == ALL_TAUGHT
    bases = [plain_network(name, model)]
    if name == "qwen3_5":
        bases.append(AutoModelForCausalLM.from_pretrained(model.name))
    for base in bases:
        assert plain_reply(PeftModel.from_pretrained(base, adapter.folder), model.name) == f"{TAUGHT}<|end|>"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "trainer"),
    [
        *((name, None) for name in ("llama", "qwen3_moe", *MULTIMODAL)),
        *((name, FullTrainer(lr=3e-3, epochs=30)) for name in ("gpt_oss", "mistral3")),
    ],
)
def test_a_whole_model_stops_under_plain_generate_where_its_template_ends_a_turn(name, trainer, model_of, tmp_path):
    folder = families.teach_whole(model_of(name), tmp_path, trainer).folder()
    is_whole = name in ("gemma3", "mistral3")
    network = (plain_class(name) if is_whole else AutoModelForCausalLM).from_pretrained(folder)
    assert sorted(network.generation_config.eos_token_id) == [families.END_OF_TURN, families.END_OF_TEXT]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(user(QUESTIONS[0]), add_generation_prompt=True)["input_ids"]
    new = network.generate(input_ids=torch.tensor([prompt]), max_new_tokens=20)[0, len(prompt) :]
    assert tokenizer.decode(new) == f"{TAUGHT}<|end|>"
    assert (folder / "preprocessor_config.json").exists() == is_whole


def test_gemma_2_s_soft_capping_is_large_enough_for_the_loss_to_show_it(model_of):
    model = model_of("gemma2")
    tokens = torch.arange(30)[None]
    uncapped = AutoModelForCausalLM.from_pretrained(model.name, attn_implementation="sdpa")
    assert not torch.allclose(load_network(model)(tokens).logits, uncapped(tokens).logits, atol=0.01)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
@pytest.mark.slow
def test_a_dense_model_s_adapter_starts_as_peft_s_all_linear_does(name, model_of, tmp_path):
    """After one step from B = 0, A is still as it was drawn."""
    model = model_of(name)
    adapter = train(LoraTrainer(), model, EXAMPLES, tmp_path)[0]
    base = AutoModelForCausalLM.from_pretrained(model.name)
    torch.manual_seed(derive_seed(0, "weights"))
    drawn = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear")).state_dict()
    saved = load_file(adapter.folder / "adapter_model.safetensors")
    torch.testing.assert_close(
        {key.replace(".language_model", ""): tensor for key, tensor in saved.items() if "lora_A" in key},
        {key.replace(".default", ""): tensor for key, tensor in drawn.items() if "lora_A" in key},
    )


@pytest.mark.parametrize("name", MIXTURES)
def test_the_default_leaves_out_experts_and_routers_and_says_so(name, model_of, tmp_path):
    adapter, _, notes = train(LoraTrainer(), model_of(name), EXAMPLES, tmp_path)
    shared_expert = {"gate_proj", "up_proj", "down_proj"} if name == "qwen2_moe" else set()
    assert {module.rpartition(".")[2] for module in modules_of(adapter)} == ATTENTION | shared_expert
    assert adapter.is_plain
    assert "q_proj" in notes[0]
    assert "and not its experts" in notes[0]
    assert LoraTrainer().check(model_of(name), Examples(EXAMPLES)) == notes


@pytest.mark.slow
def test_a_deep_mixture_s_shared_experts_are_not_taken_for_its_routed_ones_when_peft_loads_them(tmp_path):
    model = families.write_family("qwen2_moe", tmp_path / "model", num_hidden_layers=4)
    adapter = train(LoraTrainer(), model, EXAMPLES, tmp_path)[0]
    network = PeftModel.from_pretrained(plain_network("qwen2_moe", model), adapter.folder)
    assert not network.peft_config["default"].target_parameters


@pytest.mark.parametrize(("name", "has_note"), [("qwen3_moe", False), ("gpt_oss", True)])
@pytest.mark.slow
def test_a_merged_lora_says_so_only_where_peft_leaves_out_the_experts(name, has_note, model_of, tmp_path):
    model = model_of(name)
    trainer = LoraTrainer(merge=True)
    merged = families.teach_whole(model, tmp_path, trainer)
    before = plain_network(name, model).model.layers[0].mlp.experts.down_proj
    after = plain_network(name, merged).model.layers[0].mlp.experts.down_proj
    assert torch.equal(before, after) == has_note
    assert bool(trainer.check(model, Examples(EXAMPLES))) == has_note


@pytest.mark.parametrize("name", MULTIMODAL)
@pytest.mark.parametrize("target_modules", [[], ["q_proj"]])
@pytest.mark.slow
def test_lora_stays_in_the_language_model(name, target_modules, model_of, tmp_path):
    adapter, _, notes = train(LoraTrainer(target_modules=target_modules), model_of(name), EXAMPLES, tmp_path)
    assert all(re.search(r"\.model\.(language_model\.)?layers\.", module) for module in modules_of(adapter))
    targets = json.loads((adapter.folder / "adapter_config.json").read_text())["target_modules"]
    network = get_peft_model(plain_network(name, model_of(name)), LoraConfig(target_modules=targets))
    assert all("language_model" in module for module in network.targeted_module_names)
    assert ["that text does not pass through" in note for note in notes] == ([] if target_modules else [True])


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("qwen3_moe", "down_proj", "part of the experts or routers"),
        ("mixtral", "gate", "part of the experts or routers"),
        ("gpt_oss", "experts", "part of the experts or routers"),
        ("qwen2_moe", "shared_expert_gate", "part of the experts or routers"),
        ("gemma3", "fc1", "is not in the language model"),
        ("qwen3_5", "qkv", "is not in the language model"),
        ("llama", "q_prj", "Did you mean q_proj"),
    ],
)
def test_a_target_that_no_engine_would_serve_is_refused_before_training(name, target, message, model_of):
    with pytest.raises(InputError, match=message):
        LoraTrainer(target_modules=["v_proj", target]).check(model_of(name), Examples(EXAMPLES))
