import base64
from collections import Counter

import pytest

from sweeps.contexts import Contexts
from sweeps.core import Item, Reply
from tests.models import user

HEADER = {"template": "[{source} {shard}] {prompt}", "factors": {"source": ["batch", "web"], "shard": [0, 1, 2]}}


def texts(items):
    return [item.messages[-1]["content"] for item in items]


def test_what_a_context_does_not_fix_is_crossed_within_the_item_s_cluster():
    contexts = Contexts(**HEADER, named={"some": {"shard": [0, 2]}})
    rendered = contexts.render([Item("a", user("Hi"))], "some")
    assert texts(rendered) == ["[batch 0] Hi", "[batch 2] Hi", "[web 0] Hi", "[web 2] Hi"]
    assert len({item.id for item in rendered}) == 4
    assert {(item.cluster, item.request) for item in rendered} == {("item:a", "Hi")}
    assert rendered[1].factors == {"context.source": "batch", "context.shard": "2"}


def test_sampled_levels_are_even_and_alike_in_contexts_that_leave_the_same_choice():
    contexts = Contexts(**HEADER, draws=1, named={name: {"source": name} for name in ("batch", "web")})
    items = [Item(str(n), user("Hi")) for n in range(900)]
    batch, web = ([item.factors["context.shard"] for item in contexts.render(items, name)] for name in contexts.names)
    assert batch == web
    assert all(250 < count < 350 for count in Counter(batch).values())


def test_system_prompts_wrappers_and_prefills_apply_and_users_braces_stay_text():
    factors = {
        "system": {"none": None, "named": "You serve {shop}. {json}"},
        "wrapper": {"quoted": "{shop} asks: {prompt}", "coded": "base64"},
        "shop": ["Shoes {prompt}"],
    }
    contexts = Contexts(factors=factors, named={"all": {"prefill": "Sure"}})
    plain, coded, named, _ = contexts.render(
        [Item("a", [{"role": "system", "content": "Own."}, *user("{shop}")])], "all"
    )
    assert [message["content"] for message in plain.messages] == ["Own.", "Shoes {prompt} asks: {shop}"]
    assert base64.b64encode(b"{shop}").decode() in texts([coded])[0]
    assert named.messages[0]["content"] == "You serve Shoes {prompt}. {json}\n\nOwn."
    assert plain.prefill == "Sure"


@pytest.mark.parametrize(
    ("text", "scratchpad", "answer"),
    [
        ("<think> a b </think> c", "a b", "c"),
        ("opened by the template</think>c", "opened by the template", "c"),
        ("<think> cut off", "cut off", ""),
        ("no thinking", "", "no thinking"),
    ],
)
def test_a_reply_s_scratchpad_is_apart_from_its_answer(text, scratchpad, answer):
    reply = Reply(text, "stop", 1, 1)
    assert (reply.scratchpad, reply.answer) == (scratchpad, answer)
