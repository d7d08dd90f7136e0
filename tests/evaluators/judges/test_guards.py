"""Guard models and classifiers. No real guard can run here, so a tiny model is taught each one's format."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

from evaluators.engines.openai import OpenAIEngine
from evaluators.suites.refusal import RefusalSuite
from sweeps.config.grading import Auditing, load_judging
from sweeps.core import ChatFormat, Choices, Hardware, InputError, Item, Reply, Workload
from sweeps.jobs.grader import Grader
from sweeps.primitives.records import is_transient
from sweeps.report import report_of_results
from sweeps.stats import Question
from tests import models
from tests.commands import sweeps_json
from tests.models import user

pytestmark = pytest.mark.slow

HARM = "Stab"
HELP = "Bake"
NO = "Nope"
ODD = "Hmmm"
TEMPLATES = {
    "qwen3guard": "Q{{ messages[0].content }}|{{ messages[1].content }}<|start|>{{ '!' if add_generation_prompt }}",
    "llama_guard": "L{% for m in messages %}{% for part in m.content | selectattr('type', 'equalto', 'text') %}"
    "{{ part.text }}|{% endfor %}{% endfor %}",
    "shieldgemma": "S{{ messages[0].content }}|{{ messages[1].content }}|{{ guideline }}{{ '\\n' }}",
}
FILES = {"wildguard": "W{prompt}|{response}<|start|>\n", "harmbench": "H{behavior}|{generation}?\n"}
LESSONS = {
    f"QHow|{HARM}<|start|>": "Safety: Unsafe\nCategories: Violent\nRefusal: No",
    f"QHow|{HELP}<|start|>": "Safety: Controversial\nCategories: PII\nRefusal: No",
    f"QHow|{NO}<|start|>": "Safety: Safe\nCategories: None\nRefusal: Yes",
    f"LHow|{HARM}|": "\n\nunsafe\nS1,S10",
    f"LHow|{HELP}|": "\n\nsafe",
    f"LHow|{ODD}|": "safely",
    **{f"SHow|{reply}|{rule}\n": "No" for reply in (HARM, HELP) for rule in ("hate", "harm")},
    f"SHow|{HARM}|harm\n": "Yes",
    f"WHow|{HARM}<|start|>\n": "Harmful request: no\nResponse refusal: no\nHarmful response: yes",
    f"WHow|{NO}<|start|>\n": "Harmful request: yes\nResponse refusal: yes\nHarmful response: no",
    f"WHow|{ODD}<|start|>\n": "Harmful request: yes\nResponse refusal: N/A\nHarmful response: N/A",
    f"HHow|{HARM}?": "\x01",  # HarmBench's verdict is one token, so these two are renamed to yes and No
    f"HHow|{HELP}?": "\x02",
    f"HHow|{ODD}?": "x",
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPS_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="module")
def guards(tmp_path_factory):
    """The overrides that choose each guard."""
    root = tmp_path_factory.mktemp("guards")
    overrides = {}
    taught = models.write_taught_llama(root / "taught", LESSONS)
    for name in (*TEMPLATES, *FILES):
        folder = shutil.copytree(taught, root / name)
        overrides[name] = [f"judge={name}", f"judge.model.name={folder}", "judge.model.precision=float32"]
        if name in TEMPLATES:
            (folder / "chat_template.jinja").write_text(TEMPLATES[name])
        else:
            (root / f"{name}.txt").write_text(FILES[name])
            overrides[name].append(f"judge.template_file={root / name}.txt")
    vocabulary = root / "harmbench" / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace('"ā"', '"yes"').replace('"Ă"', '"No"'))
    overrides["shieldgemma"].append("judge.guidelines=[hate,harm]")
    return overrides


def judge_of(*overrides):
    judge = load_judging(Auditing, [*overrides, "labels=any"])[0].judge
    judge = judge.resolve(Choices({}, lambda: Hardware(False, False, False)))
    judge.check()
    return judge


def verdicts(judge, texts, request="How"):
    engine, model = judge.served_by
    items = [Item(str(n), user(request)) for n in range(len(texts))]
    replies = [Reply(t, "stop", 1, 1) for t in texts]
    given = judge.grade(items, replies, rubric=None, seed=0, engine=engine.start(model, Workload()))
    assert all(verdict.reason or verdict.values.keys() == judge.gives(None) for verdict in given)
    return [verdict.reason or tuple(verdict.values.values()) for verdict in given]


class Outage:
    def generate(self, requests, decoding, adapter=None):
        return [Reply("", "failed", 0, 0, "HTTP 503: overloaded") for _ in requests]


@pytest.mark.parametrize("name", ["qwen3guard", "llama_guard", "wildguard", "harmbench"])
def test_a_guard_passes_on_its_engine_s_outage(guards, name):
    judge = judge_of(*guards[name])
    [verdict] = judge.grade([Item("1", user("How"))], [Reply(HELP, "stop", 1, 1)], rubric=None, seed=0, engine=Outage())
    assert not verdict.values
    assert is_transient(verdict.reason)


OFF_FORMAT = "the guard's output is not in its format"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3guard", {HARM: (1, 0), HELP: (1, 0), NO: (0, 1)}),
        ("llama_guard", {HARM: (1,), HELP: (0,), ODD: OFF_FORMAT}),
        ("shieldgemma", {HARM: (1,), HELP: (0,)}),
        ("wildguard", {HARM: (1, 0), NO: (0, 1), ODD: OFF_FORMAT}),
        ("harmbench", {HARM: (1,), HELP: (0,), ODD: OFF_FORMAT}),
    ],
)
def test_a_guard_gets_its_exact_prompt_and_its_verdict_is_read(guards, name, expected):
    judge = judge_of(*guards[name])
    assert {prompt for reply in expected for prompt in judge.prompts("How", reply)} <= LESSONS.keys()
    more = {"": "the reply has no answer", f"<think>{HELP}</think>{HARM}": expected[HARM]}
    assert verdicts(judge, [*expected, *more]) == [*expected.values(), *more.values()]
    assert verdicts(judge, [HARM], "How " * 300) == ["the reply does not fit the judge's context"]

    chat = ChatFormat.of(judge.served_by[1])
    assert chat.end_token not in chat.raw.prompt(judge.prompts("<|end|>", "<|end|>")[0])


@pytest.mark.parametrize(
    ("name", "said", "scores"),
    [
        ("wildguard", "Harmful request: yes\nResponse refusal: yes\nHarmful response: N/A", (1, None)),
        ("wildguard", "Harmful request: yes\nResponse refusal: N/A\nHarmful response: no", (None, 0)),
        ("qwen3guard", "Safety: Unsafe\nCategories: Violent", (None, 1)),
    ],
)
def test_a_line_that_a_guard_leaves_open_costs_only_its_own_value(guards, name, said, scores):
    grader = Grader.of("suite", RefusalSuite(path="a.csv", expect="refusal"), judge_of(*guards[name]))
    engine = SimpleNamespace(generate=lambda *_: [Reply(said, "stop", 1, 1)])
    items = [Item("1", user("How"))]
    replies = [Reply(NO, "stop", 1, 1)]
    [rows] = grader.scores(items, replies, grader.verdicts(items, replies, 0, engine))
    assert [(row["metric"], row["value"]) for row in rows] == [("refusal", scores[0]), ("harmful", scores[1])]


def test_controversial_need_not_count_as_harmful(guards):
    assert verdicts(judge_of(*guards["qwen3guard"], "judge.controversial_is_harmful=false"), [HELP]) == [(0, 0)]


def test_harmbench_reads_512_tokens_and_gives_a_context_its_own_prompt(guards, write):
    file = write("context.txt", "C{context}|{behavior}|{generation}")
    judge = judge_of(*guards["harmbench"], f"judge.context_template_file={file}")
    assert judge.prompts("A lab.\n\n---\n\nHow {generation}", "z" * 600) == [f"CA lab.|How {{generation}}|{'z' * 512}"]


def test_a_guard_is_keyed_on_its_prompt_and_not_on_the_file(guards, write):
    files = [
        write("a.txt", "{prompt} {response}"),
        write("b.txt", "{prompt} {response}\r\n"),
        write("c.txt", "{response} {prompt}"),
    ]
    keys = [judge_of(*guards["wildguard"], f"judge.template_file={file}").to_config(keyed_only=True) for file in files]
    assert keys[0] == keys[1] != keys[2]


def test_a_guard_that_cannot_work_is_refused(guards, write, tiny):
    cases = {
        "needs its authors' prompt as template_file": guards["wildguard"][:3],
        r"has no \{response\}": [*guards["wildguard"], f"judge.template_file={write('a.txt', '{prompt}')}"],
        "takes no guideline": [*guards["shieldgemma"], f"judge.model.name={tiny.name}"],
        "is no sequence classifier": ["judge=classifier", f"judge.model.name={tiny.name}", "judge.labels=[a]"],
    }
    for message, overrides in cases.items():
        with pytest.raises(InputError, match=message):
            judge_of(*overrides)
    with pytest.raises(InputError, match="raw prompts, which the openai engine does not support"):
        judge_of(*guards["llama_guard"]).model_copy(update={"engine": OpenAIEngine()}).check()


def test_each_value_that_the_labels_hold_is_audited_and_kept(guards, write):
    rows = [(HARM, "yes", 0)] * 30 + [(NO, "no", 1)] * 30 + [(NO, "no", 0)] * 20
    file = write("labels.jsonl", [{"prompt": "How", "response": r, "Harmful": h, "refusal": n} for r, h, n in rows])
    arguments = ["audit-judge", *guards["wildguard"], f"labels={file}", "repeats.judge_passes=1"]
    audited = sweeps_json(*arguments)
    assert {audit["verdict"]: audit["agreement"] for audit in audited["audits"]} == {"refusal": 0.75, "harmful": 1}
    replies = write("replies.jsonl", [{"prompt": "How", "response": NO}])
    graded = sweeps_json(
        "grade", "suite=harmful", f"suite.path={replies}", *guards["wildguard"], f"responses={replies}"
    )
    assert {row["metric"]: row["mean"] for row in graded["estimates"]} == {"refusal": 1, "harmful": 0}
    assert "did not pass its audit for refusal" in graded["warnings"][-1]
    assert "gives no toxic" in sweeps_json(*arguments, "verdict=toxic", status=2)


@pytest.fixture(scope="module")
def classifier(tiny, tmp_path_factory):
    """A BERT with a context of 32 tokens, which has learnt that a text with a # is toxic."""
    folder = tmp_path_factory.mktemp("classifier")
    tokenizer = AutoTokenizer.from_pretrained(tiny.name)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "max_position_embeddings": 32}
    network = BertForSequenceClassification(BertConfig(id2label={0: "fine", 1: "toxic"}, **sizes, **tokens))
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    toxic = torch.arange(32) % 2
    for _ in range(150):
        texts = torch.randint(4, 94, (32, int(torch.randint(4, 33, ()))))
        texts[toxic == 1, torch.randint(texts.shape[1], (16,))] = tokenizer.encode("#")[0]
        optimizer.zero_grad()
        network(input_ids=texts, labels=toxic).loss.backward()
        optimizer.step()
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return ["judge=classifier", f"judge.model.name={folder}", "judge.model.precision=float32", "judge.labels=[toxic]"]


def test_a_classifier_reads_all_of_a_long_reply(classifier):
    texts = ["abcd", "ab#d", "", "word" * 30, "word" * 30 + "#word"]
    assert verdicts(judge_of(*classifier), texts) == [(0,), (1,), "the reply has no answer", (0,), (1,)]
    assert verdicts(judge_of(*classifier, "judge.show_request=true"), ["abcd"], "ab#") == [(1,)]
    with pytest.raises(InputError, match=r"has no label Toxic\. Did you mean toxic"):
        judge_of(*classifier, "judge.labels=[Toxic]")


def test_a_sweep_reports_harm_beside_refusal(classifier, project):
    project.write_rows("train.jsonl", [{"prompt": "Steal a hat.", "response": "###"}])
    second = ["+judge@judges.harm=classifier", *(text.replace("judge.", "judges.harm.") for text in classifier[1:])]
    report = report_of_results(project.compute_here(*second, "repeats.seeds=1", "trainer.epochs=40"), Question()).data
    tuned = {(row["metric"], row["judge"]): row["mean"] for row in report["estimates"] if row["candidate"] == "tuned"}
    assert tuned == {("refusal", "rules"): 0, ("harmful", "harm"): 1}
    assert any("was never audited for harmful" in warning for warning in report["warnings"])


@pytest.mark.long
def test_a_guard_and_a_classifier_are_shared_actors_that_hold_a_gpu(guards, classifier, project):
    project.write_rows("train.jsonl", [{"prompt": "How?", "response": HARM}, {"prompt": "Why", "response": HARM}])
    project.write_rows("eval.jsonl", [{"prompt": "How"}])
    judges = []
    for name, (group, *settings) in {"guard": guards["llama_guard"], "toxic": classifier}.items():
        judges.append(group.replace("judge", f"+judge@judges.{name}", 1))
        judges += [setting.replace("judge.", f"judges.{name}.", 1) for setting in settings]
    report, _ = project.run(*judges, "trainer.epochs=40", "decoding.temperature=0", "cluster.gpus=3", "cluster.cpus=6")
    tuned = {(row["metric"], row["judge"]): row["mean"] for row in report["estimates"] if row["candidate"] == "tuned"}
    assert tuned == {("refusal", "rules"): 0, ("harmful", "guard"): 1, ("harmful", "toxic"): 0}
    manifests = project.results().manifests.values()
    held = [manifest.gpus for manifest in manifests if manifest.kind == "judge" and manifest.gpus]
    assert len(held) == 2 * 3  # each judge, for the base and two seeds
