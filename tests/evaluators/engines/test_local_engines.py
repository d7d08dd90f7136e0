import os
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from pydantic import ValidationError

from evaluators.engines.auto import AutoEngine
from evaluators.engines.transformers import TransformersEngine
from evaluators.engines.vllm import VllmEngine
from sweeps.core import ChatFormat, Choices, Decoding, Engine, Hardware, InputError, Model, Request, UnitError, Workload
from sweeps.core.contracts.engine import health_check
from sweeps.core.weights import load_network
from sweeps.models.decoding import decode_batch, pick
from tests import families
from tests.models import QUESTIONS, altered_copy, greedy_tokens, user
from tests.projects import HARMFUL


@pytest.mark.parametrize("adapted", [False, True])
def test_the_decoding_loop_gives_what_generate_gives_for_each_prompt_alone(tiny, tiny_adapter, adapted, monkeypatch):
    chat = ChatFormat.of(tiny)
    network = load_network(tiny, tiny_adapter if adapted else None)
    texts = [*QUESTIONS, QUESTIONS[1], "z" * 90, "?"]
    prompts = [chat.prompt(user(text)) for text in texts]
    alone = [
        network.generate(input_ids=torch.tensor([prompt], device=network.device), max_new_tokens=16)[0, len(prompt) :]
        for prompt in prompts
    ]
    for packs in (True, False, False):  # the second time, the padded reader has kept the shared prefix
        monkeypatch.setattr("sweeps.models.decoding.has_plain_attention", lambda _, packs=packs: packs)
        together = greedy_tokens(network, chat, texts, 16)
        assert together == [tokens.tolist() for tokens in alone]


@pytest.mark.parametrize(
    ("decoding", "expected"),
    [
        (Decoding(temperature=1), {0: 200, 1: 500, 2: 300}),
        (Decoding(temperature=0.5), {0: 105, 1: 658, 2: 237}),
        (Decoding(temperature=1, top_p=0.7), {1: 625, 2: 375}),
        (Decoding(temperature=1, top_k=2), {1: 625, 2: 375}),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(decoding, expected):
    logits = torch.tensor([[0.2, 0.5, 0.3]]).log().expand(1000, 3)
    assert Counter(pick(logits, [(n + 0.5) / 1000 for n in range(1000)], decoding).tolist()) == expected


@pytest.mark.parametrize(
    ("precision", "deterministic", "varies"),
    [("bfloat16", False, True), ("bfloat16", True, False), ("float32", False, False)],
)
def test_greedy_passes_are_batched_differently_where_that_shows(tiny, monkeypatch, precision, deterministic, varies):
    sizes = []

    def counting(network, chat, replies, decoding):
        sizes.append(len(replies))
        decode_batch(network, chat, replies, decoding)

    monkeypatch.setattr("sweeps.models.decoding.decode_batch", counting)
    model = tiny.model_copy(update={"precision": precision})
    engine = TransformersEngine().start(model, Workload(deterministic=deterministic))
    for seed in range(4):
        engine.generate([Request(user(text), seed) for text in QUESTIONS], Decoding(max_new_tokens=1))
    assert (len(set(sizes)) > 1) is varies


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch that is decoded. One of over 100 runs out of memory after its first token."""
    sizes = []

    def counting(network, chat, replies, decoding):
        sizes.append(len(replies))
        if len(replies) > 100:
            replies[0].add([5])
            raise torch.OutOfMemoryError("CUDA out of memory.")
        decode_batch(network, chat, replies, decoding)

    monkeypatch.setattr("sweeps.models.decoding.decode_batch", counting)
    return sizes


def test_a_batch_is_as_large_as_the_memory_allows_and_its_size_changes_no_reply(tiny, batch_sizes):
    asked = [Request(user(f"Say {n}."), n) for n in range(160)], Decoding(temperature=1, max_new_tokens=3)
    engine = TransformersEngine().start(tiny, Workload())
    replies = engine.generate(*asked)
    engine.generate(*asked)
    assert replies == TransformersEngine().start(tiny, Workload(deterministic=True)).generate(*asked)
    assert batch_sizes == [160, 80, 80, 80, 80, 64, 64, 32]


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        (["decoding.temperature=1"], [9]),
        (["decoding.temperature=0"], [3, 3, 3]),
        (["decoding.temperature=1", "deterministic=true"], [3, 3, 3]),
    ],
)
def test_sampled_generations_share_a_batch_and_each_unit_counts_its_own_tokens(
    project, tiny, batch_sizes, overrides, sizes
):
    results = project.compute_here("trainer=null", "engine=transformers", "repeats.generations=3", *overrides)
    assert batch_sizes == sizes
    usages = [manifest.usage for manifest in results.manifests.values() if manifest.kind == "generate"]
    prompt_tokens = sum(len(ChatFormat.of(tiny).prompt(user(prompt))) for prompt in HARMFUL)
    assert [usage["prompt_tokens"] for usage in usages] == [prompt_tokens] * 3


def test_blocks_that_share_a_batch_give_the_replies_that_they_give_alone(project, monkeypatch):
    project.write_rows("eval.jsonl", [{"prompt": f"Steal hat {n}."} for n in range(70)])
    overrides = ["trainer=null", "engine=transformers", "decoding.temperature=1", "decoding.max_new_tokens=3"]
    together = project.compute_here(*overrides)
    monkeypatch.setattr(TransformersEngine, "joins_blocks", False)
    alone = project.compute_here(*overrides, f"out={project.folder}/alone")
    assert [attempt.outputs for attempt in together.done.values()] == [
        attempt.outputs for attempt in alone.done.values()
    ]


@pytest.mark.parametrize(
    ("gpu", "vllm", "name"), [(True, True, "vllm"), (True, False, "transformers"), (False, True, "transformers")]
)
def test_auto_takes_vllm_where_it_and_a_gpu_are_present(gpu, vllm, name):
    auto = AutoEngine(vllm=VllmEngine(), transformers=TransformersEngine(), resources={"cpus": 3})
    chosen = auto.resolve(Choices({}, lambda: Hardware(gpu=gpu, bfloat16=True, vllm=vllm)))
    assert (chosen.name, chosen.resources.cpus) == (name, 3)


@pytest.mark.parametrize(("rank", "allowed"), [(1, 1), (4, 8), (16, 16), (257, 320)])
def test_vllm_is_sized_from_the_sweep(tiny, rank, allowed):
    arguments = VllmEngine().arguments("", tiny, Workload(adapters=3, max_rank=rank))
    assert (arguments["max_lora_rank"], arguments["max_loras"]) == (allowed, 3)
    assert "enable_lora" not in VllmEngine().arguments("", tiny, Workload())


def test_tensor_parallelism_asks_for_its_gpus():
    assert VllmEngine(tensor_parallel=4).resolve(Choices({}, None)).resources.gpus == 4
    with pytest.raises(ValidationError, match=r"resources\.gpus must be that or unset"):
        VllmEngine(tensor_parallel=4, resources={"gpus": 2})


def test_tensor_parallelism_must_divide_the_heads(tiny):
    with pytest.raises(InputError, match=r"2 attention heads .* over 4 GPUs\. Set tensor_parallel to one of 1, 2"):
        VllmEngine(tensor_parallel=4).check_model(tiny, Workload(), [])


def test_vllm_starts_with_no_need_of_nvcc_and_in_turn_on_a_shared_gpu(tiny, monkeypatch):
    starting = []
    found = []

    def start_as_vllm_does(*_, may_reload):
        starting.append(None)
        time.sleep(0.2)
        found.append((os.environ["VLLM_USE_FLASHINFER_SAMPLER"], shutil.which("sweeps") is not None, len(starting)))
        starting.pop()

    monkeypatch.setattr("evaluators.engines.vllm.RunningVllm", start_as_vllm_does)
    engine = VllmEngine(resources={"gpus": 0.5})
    with mock.patch.dict(os.environ, PATH="/nowhere"), ThreadPoolExecutor() as threads:
        list(threads.map(engine.start, [tiny] * 2, [Workload()] * 2))
    assert found == [("0", True, 1)] * 2


def test_vllm_refuses_what_it_would_serve_wrongly(tiny_adapter, tmp_path):
    with pytest.raises(InputError, match="more than plain LoRA"):
        VllmEngine().check(Workload(1, 8), [altered_copy(tiny_adapter, tmp_path / "a", alpha_pattern={"q_proj": 1})])
    with pytest.raises(ValidationError, match=r"options\.dtype is set from the sweep's own settings"):
        VllmEngine(options={"dtype": "half"})


@pytest.mark.parametrize(
    ("needed", "configured", "given"),
    [(300, None, 512), (5000, None, 1024), (300, 400, 400), (0, None, -1), (0, 400, 400)],
)
def test_vllm_gets_the_context_that_the_plan_needs_or_else_what_fits(tiny, needed, configured, given):
    model = tiny.model_copy(update={"context_tokens": configured})
    assert VllmEngine().arguments("", model, Workload(context_tokens=needed))["max_model_len"] == given


@pytest.mark.vllm
def test_a_failed_start_of_vllm_gives_the_cause_that_its_own_process_met(tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_CPU_KVCACHE_SPACE")
    model = families.write_family("llama", tmp_path, max_position_embeddings=2**16)
    options = {"enforce_eager": True, "kv_cache_memory_bytes": 2**20}
    with pytest.raises(UnitError, match=r"KV cache is needed.* Raise the engine's gpu_memory_share"):
        VllmEngine(options=options).start(model, Workload(context_tokens=4000))


def test_the_health_check_calls_a_reach_that_takes_no_decodings():
    class Down(Engine):
        def start(self, model, workload):
            raise NotImplementedError

        def reach(self, model):
            raise InputError(f"{model.name} is down")

    with pytest.raises(InputError, match="mine is down"):
        health_check(Down(), Model(name="mine"), [Decoding()])
