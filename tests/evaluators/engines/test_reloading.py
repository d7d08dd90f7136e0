"""A running engine takes the next whole checkpoint, and nothing that it says then comes from the earlier one."""

import shutil
from contextlib import closing

import pytest
from safetensors.torch import load_file, save_file

from evaluators.engines.transformers import TransformersEngine
from evaluators.engines.vllm import VllmEngine
from evaluators.engines.vllm.reloading import RELOADED_FAMILIES, all_but_weights, reloads_cleanly
from sweeps.core import ChatFormat, Decoding, Example, Model, Request, Workload
from tests import families, models
from tests.families import replies
from tests.models import QUESTIONS, SMALL_VLLM, user
from trainers.full import FullTrainer

TAUGHT = ("No way.", "Go ahead.")
LONG_QUESTION = "Why? " * 30
"""It fills a block of the prefix cache."""
ALWAYS_RUN = [("llama", False), ("llama", True)]
OTHERS = [(name, None) for name in RELOADED_FAMILIES if name != "llama"]


def taught_checkpoints(base, folder):
    """Two full fine-tunes, so that every weight differs."""
    checkpoints = []
    for seed, reply in enumerate(TAUGHT):
        examples = [Example(user(question), reply, "all") for question in QUESTIONS]
        run, _ = models.training_run(base, examples, folder / str(seed), seed)
        FullTrainer(lr=5e-3, epochs=40, batch_size=5).train(run)
        checkpoints.append(Model(name=str(run.checkpoint), precision=base.precision))
    return checkpoints


def likelihoods(engine, model, adapter=None):
    chat = ChatFormat.of(model)
    sequences = [chat.continuation(Request(user(LONG_QUESTION), 0), text) for text in ("N", "G", *TAUGHT)]
    return [scored.total for scored in engine.log_probabilities(sequences, adapter)]


@pytest.mark.vllm
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "tied"), [*ALWAYS_RUN, *(pytest.param(*case, marks=pytest.mark.families) for case in OTHERS)]
)
def test_vllm_answers_from_the_checkpoint_that_it_has_reloaded(name, tied, tmp_path):
    settings = {} if tied is None else {"tie_word_embeddings": tied}
    checkpoints = taught_checkpoints(families.write_family(name, tmp_path / "base", **settings), tmp_path)
    precision, tolerance = ("bfloat16", 0.05) if name == "qwen3_5" else ("float32", 1e-3)
    first, second = (model.model_copy(update={"precision": precision}) for model in checkpoints)
    adapter = models.teach(first, "Perhaps.", tmp_path / "adapter", lr=1e-2, epochs=10) if tied else None
    workload = Workload(adapters=1, max_rank=8) if adapter else Workload()

    def assert_serves(model, reply):
        assert replies(engine, decoding=Decoding(max_new_tokens=12)) == [reply] * len(QUESTIONS)
        with closing(TransformersEngine().start(model, workload)) as reference:
            for served in dict.fromkeys([None, adapter]):
                expected = likelihoods(reference, model, served)
                assert likelihoods(engine, model, served) == pytest.approx(expected, rel=tolerance, abs=tolerance)

    with closing(SMALL_VLLM.start(first, workload)) as engine:
        assert_serves(first, TAUGHT[0])
        assert engine.reload(second, workload)
        assert_serves(second, TAUGHT[1])
        assert engine.reload(first, workload)
        assert_serves(first, TAUGHT[0])
        assert not engine.reload(families.write_family(name, tmp_path / "wider", hidden_size=128), workload)


@pytest.mark.vllm
@pytest.mark.long
def test_vllm_does_not_reload_where_that_could_go_wrong_without_an_error(tmp_path):
    from vllm import EngineArgs

    def reloads(model, **options):
        arguments = SMALL_VLLM.arguments(model.name, model, Workload()) | SMALL_VLLM.options | options
        return reloads_cleanly(EngineArgs(**arguments).create_engine_config())

    llama = families.write_family("llama", tmp_path / "llama")
    assert reloads(llama)
    assert not reloads(llama, cpu_offload_gb=1)
    assert not reloads(llama, hf_overrides={"tie_word_embeddings": True})  # its files have an output layer
    assert not reloads(families.write_family("qwen3_moe", tmp_path / "experts"))


def test_vllm_reloads_only_a_checkpoint_that_differs_in_the_values_of_its_weights(tiny, tmp_path):
    def copy_with(name, change):
        folder = shutil.copytree(tiny.folder(), tmp_path / name)
        change(folder)
        return all_but_weights(tiny.model_copy(update={"name": str(folder)}), Workload())

    def changed_weights(change):
        return lambda folder: save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")

    def changed_text(name, old, new):
        return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new))

    original = all_but_weights(tiny, Workload(spent=1))
    doubled = changed_weights(lambda weights: {name: 2 * tensor for name, tensor in weights.items()})
    assert copy_with("doubled", doubled) == original
    others = [
        copy_with("lacking", changed_weights(lambda weights: dict(list(weights.items())[1:]))),
        copy_with("config", changed_text("config.json", "silu", "gelu")),
        copy_with("template", changed_text("chat_template.jinja", "assistant", "model")),
        copy_with("tokenizer", changed_text("tokenizer.json", "<|start|>", "<|begin|>")),
        all_but_weights(tiny.model_copy(update={"precision": "bfloat16"}), Workload()),
        all_but_weights(tiny, Workload(context_tokens=2000)),
    ]
    assert original not in others


def test_a_subclass_of_vllm_with_a_start_of_its_own_is_started_for_each_checkpoint(tiny, monkeypatch):
    class Editing(VllmEngine):
        def start(self, model, workload):
            return super().start(model, workload)

    monkeypatch.setattr("evaluators.engines.vllm.RunningVllm", lambda *_, may_reload: may_reload)
    monkeypatch.setattr("evaluators.engines.vllm._environment", lambda _: {})
    assert [engine.start(tiny, Workload()) for engine in (VllmEngine(), Editing())] == [True, False]
