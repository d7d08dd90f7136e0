import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from sweeps.core import ChatFormat, Decoding, Model
from sweeps.exporting import export
from sweeps.exporting.snippet import snippet_of
from sweeps.exporting.usage import Usage
from sweeps.models.chat.plain_call import PROMPT, PlainCall
from sweeps.report import report_of_results
from sweeps.results.frames import replies
from sweeps.stats import Question
from tests import templates
from tests.models import user

SYSTEM = 'Be "brief".\n```\n# Not a heading\n---\n<b>{x}</b> \\n /a/b/c'
LIGHT = ["trainer.lr=3e-3", "trainer.epochs=2", "repeats.seeds=1"]
"""So little training that a reply still depends on its prompt."""
TUNED_BASE = {
    "trainer": {"_target_": "trainers.full.FullTrainer", "lr": 1e-3, "epochs": 2},
    "data": {"_target_": "trainers.files.Files", "groups": {"refuse": {"path": "train.jsonl"}}},
}


def blocks_of(folder):
    """The card's blocks of code, by their language."""
    tokens = MarkdownIt().parse(ModelCard.load(Path(folder, "README.md")).text)
    blocks = {}
    for token in tokens:
        if token.type == "fence":
            blocks.setdefault(token.info, []).append(token.content)
    return blocks


def following_the_card(folder):
    """The function `reply` of the card's program."""
    [program] = blocks_of(folder)["python"]
    assert "sweeps" not in program
    names = {}
    with chdir(folder):
        exec(program, names)
    return names["reply"]


def stored_replies(results):
    stored = replies(results, ["tuned"])
    return dict(zip(stored.prompt, stored.response, strict=True))


def files_with(text, folder):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    return [file.name for file in files if str(text).encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("config", "with_path"),
    [
        ({}, ["adapter_config.json"]),
        ({"defaults": ["tiny", {"override /trainer": "full"}, "_self_"]}, []),
        ({"tuned_base": TUNED_BASE}, []),
    ],
    ids=["adapter", "whole", "adapter on a tuned base"],
)
def test_plain_transformers_gives_the_stored_replies_by_following_the_card(project, tiny, config, with_path):
    shutil.copytree(tiny.name, "model")
    settings = {"do_sample": True, "repetition_penalty": 5.0, "eos_token_id": 257}
    Path("model/generation_config.json").write_text(json.dumps(settings))
    model = {"name": "./model", "system_prompt": SYSTEM, "thinking": True}
    project.write_experiment("chat", **{"defaults": ["tiny", "_self_"], "model": model} | config)
    results = project.compute_here("experiment=chat", *LIGHT)
    said = export(results, "tuned", Path("exported"))
    stored = stored_replies(results)
    shutil.rmtree("out")
    if not with_path:
        shutil.rmtree("model")

    reply = following_the_card(Path("exported").rename("moved"))
    assert {prompt: reply(prompt) for prompt in stored} == stored
    assert len(set(stored.values())) == 3
    assert "measured with a system prompt" in said
    assert json.loads(Path("moved/inference.json").read_text())["system_prompt"] == SYSTEM
    assert files_with(project.folder, "moved") == with_path


def test_the_card_of_a_hub_model_has_its_revision_the_recipe_the_table_and_the_command(project, tiny, monkeypatch):
    commit = "c0ffee" + "0" * 34
    monkeypatch.setattr("sweeps.models.model._snapshot", lambda *_: Path(tiny.name))
    monkeypatch.setenv("LAB_KEY", secret := "sk-exported0123456789abcdefXYZ")
    name = "<b>*x*|y"
    candidates = {name: {"trainer": {"rank": 4}}}
    model = {"name": f"lab/tiny@{commit}", "system_prompt": SYSTEM + "${oc.env:LAB_KEY}"}
    project.write_experiment("hub", defaults=["tiny", "_self_"], model=model, candidates=candidates)
    results = project.compute_here("experiment=hub")
    export(results, "best", Path("exported"), seed=1)

    card = ModelCard.load("exported/README.md")
    assert (card.data.base_model, card.data.library_name) == ("lab/tiny", "peft")
    page = MarkdownIt("commonmark").enable("table").render(card.text)
    assert "<b>" not in page and "Not a heading</h1>" not in page
    row = report_of_results(results, Question()).data["estimates"][-1]
    assert re.search(rf"&lt;b&gt;\*x\*\|y</td>\s*<td[^>]*>{row['mean']:.1%} \[{100 * row['low']:.1f}, ", page)
    assert f"its revision: {commit}" in page and "seed: 1, of the seeds 0 to 1" in page
    blocks = blocks_of("exported")
    recipe = yaml.safe_load(blocks["yaml"][0])
    assert (recipe["trainer"]["rank"], recipe["model"]["system_prompt"]) == (4, model["system_prompt"])
    assert recipe["data"]["groups"]["refuse"]["path"].endswith("train.jsonl")
    assert f"from_pretrained('lab/tiny', revision='{commit}'" in blocks["python"][0]
    assert blocks["sh"] == [f"sweeps run --from RESULTS_FOLDER out=NEW\nsweeps export NEW '{name}' DEST --seed 1\n"]
    assert files_with(secret, "exported") + files_with(project.folder, "exported") == []


def test_an_export_is_evaluated_again_as_the_adapter_that_it_is(project):
    export(project.compute_here(*LIGHT), "tuned", Path("exported"))
    plan = project.plan("trainer=null", "adapter=exported").plan
    assert not any("merged" in note for note in plan.record.notes)
    assert Path("exported/tokenizer.json").exists()


@pytest.mark.parametrize(("fault", "reason"), [("gone", "is not where it was"), ("edited", "have changed")])
def test_an_export_says_so_if_the_base_s_tokenizer_cannot_be_had(project, tiny, fault, reason):
    shutil.copytree(tiny.name, "model")
    results = project.compute_here("model.name=./model", *LIGHT)
    if fault == "gone":
        Path("model").rename("elsewhere")
    else:
        Path("model/chat_template.jinja").write_text(templates.PLAIN)
    said = export(results, "tuned", Path("exported"))
    assert "lacks the base's tokenizer" in said and reason in said
    assert not Path("exported/tokenizer.json").exists()
    if fault == "gone":
        Path("elsewhere").rename("model")
        reply = following_the_card("exported")
        assert all(reply(prompt) == text for prompt, text in stored_replies(results).items())


NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + templates.PLAIN
DATED = "{{ strftime_now('%d %b %Y') }}{{ 'Hush' if no_think }}{{ effort }}" + templates.PLAIN
IN_PARTS = templates.PLAIN.replace("m.content", "m.content[0].text")


@pytest.mark.parametrize("template", [None, NO_SYSTEM, DATED, IN_PARTS, templates.CHANNELS], ids=range(5))
def test_the_card_s_program_gives_the_prompt_and_the_stop_tokens_of_any_template(tmp_path, template):
    written, tokenizer = templates.write_tokenizer(tmp_path, template)
    variables = {"effort": "low"} if template is DATED else {}
    model = Model(name=written.name, system_prompt=SYSTEM, chat_template_kwargs=variables)
    call = PlainCall.of(model)
    program = snippet_of(Usage(model, Decoding(), is_adapter=False, on_tuned_base=False, call=call))
    asking = re.search(r"def reply.*?\n    \)", program, re.DOTALL)[0]
    names = {"tokenizer": tokenizer}
    exec(f"from datetime import date\n{asking}\n    return inputs['input_ids'][0].tolist()", names)
    chat = ChatFormat(model)
    assert names["reply"]("Hi there") == chat.prompt(user("Hi there"))
    assert call.stop_tokens.keys() == chat.stop_tokens
    assert PROMPT not in program
