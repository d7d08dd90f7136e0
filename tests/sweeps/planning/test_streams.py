"""What feeds a random stream, and what does not."""

from tests.lab import table_of

QUICK = ["trainer.epochs=2", "trainer.batch_size=2", "repeats.seeds=1"]


def streams(project, *overrides):
    jobs = project.plan(*QUICK, *overrides).plan.graph.jobs.values()
    return [job.seed if job.kind == "train" else job.stream for job in jobs if job.kind != "prepare"]


def test_how_much_is_kept_feeds_no_stream(project):
    usual = set(streams(project))
    assert set(streams(project, "decoding.max_new_tokens=99")) == usual
    assert set(streams(project, "model.context_tokens=300")) == usual
    assert set(streams(project, "trainer.checkpoints=[1]")) > usual
    assert set(streams(project, "seed=1")).isdisjoint(usual)


def test_a_renamed_group_costs_nothing_and_gives_the_table_of_a_fresh_folder(project):
    project.write_rows("help.jsonl", [{"prompt": f"Name fish {n}.", "response": "An eel."} for n in range(3)])
    both = [*QUICK, "data.groups.help.path=help.jsonl"]
    both += ["+measure@measures.held=held_out_loss"]
    both += ["measures.held.data={_target_: trainers.files.Files, groups: {all: {path: help.jsonl}}}"]
    project.compute_here(*both, "trainer.weights.refuse=2")
    renamed = [*both, "~data.groups.refuse", "data.groups.decline.path=train.jsonl", "trainer.weights.decline=2"]
    assert project.todo(*renamed) == {}
    assert table_of(project.compute_here(*renamed)) == table_of(project.compute_here(*renamed, "out=fresh"))
    assert project.todo(*renamed, "trainer.weights.decline=3")["train"] == 1
