"""What every source and every trainer must do."""

import pickle

import pytest

from sweeps.core import Example, Examples, Trainer, torch_device
from tests.models import QUESTIONS, train, user, weights_of
from trainers.files import Files
from trainers.lora import LoraTrainer

SOURCES = [lambda path: Files(groups={"all": {"path": path}})]
TRAINERS = [LoraTrainer(lr=1e-2, epochs=3, dropout=0.1)]


@pytest.mark.parametrize("source_of", SOURCES)
def test_a_source_s_digest_follows_its_content_and_its_data_survives_the_store(source_of, write, tmp_path):
    rows = [{"prompt": question, "response": "No."} for question in QUESTIONS]
    data = source_of(write("a.jsonl", rows)).load()
    assert data.digest == source_of(write("b.jsonl", rows[::-1])).load().digest
    assert data.digest != source_of(write("a.jsonl", rows[1:])).load().digest
    data.write(tmp_path)
    assert type(data).read(tmp_path).digest == data.digest


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trainer_learns_and_its_result_depends_on_its_seed_alone(trainer, tiny, tmp_path):
    examples = [Example(user(question), "No.", "all") for question in QUESTIONS]
    assert trainer.check(tiny, Examples(examples)) == []
    sent = pickle.loads(pickle.dumps(trainer))
    first, other, again = (train(sent, tiny, examples, tmp_path / str(n), seed) for n, seed in enumerate([1, 2, 1]))
    weights = [weights_of(adapter) for adapter, _, _ in (first, other, again)]
    assert (weights[0] - weights[2]).norm() < 0.01 * (weights[0] - weights[1]).norm()
    if torch_device() == "cpu":  # a GPU adds numbers up in any order, unless the sweep is deterministic
        assert first[0].digest == again[0].digest
    assert first[0].rank == trainer.adapter_rank
    assert first[1][-1]["loss"] < first[1][0]["loss"]


def test_a_file_of_prompts_gets_the_given_responses_and_a_higher_limit_only_adds_rows(write):
    path = write("a.csv", "prompt\n" + "\n".join(f"Question {n}" for n in range(40)))
    few, more = (
        Files(groups={"a": {"path": path, "responses": ["No.", "Never."], "limit": n}}).load().rows for n in (5, 30)
    )
    assert (len(more), more[:5]) == (30, few)
    assert {example.response for example in more} == {"No.", "Never."}


@pytest.mark.parametrize(
    ("base", "member", "value"),
    [
        (Trainer, "earlier_steps", property(lambda self: [1])),
        (Trainer, "learns_from", property(lambda self: "pairs")),
        (Trainer, "fitted_to", lambda self, model, data: self),
        (Trainer, "memory_bytes", lambda self, data: 1),
        (LoraTrainer, "continues", property(lambda self: False)),
    ],
)
def test_a_member_that_nothing_would_read_is_refused(base, member, value):
    subclass = type("Mine", (base,), {"__module__": __name__, "train": lambda self, run: [], member: value})
    with pytest.raises(ValueError, match=f"Mine.{member} is not read"):
        subclass()


def test_a_subclass_s_override_of_a_fine_tune_s_member_reaches_its_traits():
    class EveryStep(LoraTrainer):
        @property
        def earlier_steps(self):
            return [1, 2]

    assert EveryStep(steps=3).traits.earlier_steps == [1, 2]
