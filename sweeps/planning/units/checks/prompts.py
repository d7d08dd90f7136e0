"""Refuses the settings of a model that change nothing in its prompts. A grid over one compares a thing with itself."""

from collections.abc import Iterator, Sequence
from functools import partial

from sweeps.config import Setup, Sweep
from sweeps.core import ChatFormat, Examples, InputError, InteractiveSuite, Message, Recipe, load_tokenizer
from sweeps.planning.units.builder import PlanBuilder
from sweeps.planning.units.data import load_data
from sweeps.planning.units.evaluation import suite_items
from sweeps.store import Slot
from sweeps.user_code.code import is_built_in


def require_template_check(builder: PlanBuilder, setup: Setup, slots: Sequence[Slot]) -> None:
    """Have `check_template_settings` run before any of a candidate's units."""
    if setup.model.thinking or setup.model.chat_template_kwargs:
        signature = ("template", builder.identity(setup.model), builder.identity(setup.engine))
        for slot in slots:
            builder.graph.require_check(slot.key, signature, partial(check_template_settings, setup))


def check_template_settings(setup: Setup) -> None:
    """Raise InputError if `thinking` or `chat_template_kwargs` is set in vain. It loads the tokenizer."""
    model = setup.model
    engine = setup.engine
    if not (model.thinking or model.chat_template_kwargs):
        return
    if engine.local:
        ChatFormat.of(model).check_settings()
    elif is_built_in(type(engine)):
        setting = "thinking" if model.thinking else "chat_template_kwargs"
        raise InputError(
            f"model.{setting} changes nothing, since the {engine.name} engine's server applies the chat template. "
            "Leave it out, and give the server's own option in engine.extra_body."
        )


def check_prompt_settings(builder: PlanBuilder, sweep: Sweep) -> None:
    """Raise InputError if every conversation passes over `system_prompt`, or `plain_text` is varied in vain."""
    models = {candidate.setup.model for candidate in sweep.candidates}
    for model in models:
        is_varied = model.plain_text and model.model_copy(update={"plain_text": False}) in models
        if is_varied and not load_tokenizer(model).chat_template:
            raise InputError(f"model.plain_text changes nothing, since {model.name} has no chat template. Drop it.")
    prompted = [candidate.setup for candidate in sweep.candidates if candidate.setup.model.system_prompt is not None]
    openings = (opening for setup in prompted for opening in _openings(builder, setup))
    if prompted and all(opening and opening["role"] == "system" for opening in openings):
        raise InputError(
            "model.system_prompt changes nothing, since every conversation has a system prompt of its own. Leave it "
            "out, or put the files' column in ignore_columns."
        )


def _openings(builder: PlanBuilder, setup: Setup) -> Iterator[Message | None]:
    """The first turn of each conversation that the model is given. None stands for those that are not known yet."""
    if builder.contexts:
        yield None
    for name, suite in setup.suites.items():
        if isinstance(suite, InteractiveSuite):
            yield None
        yield from (item.messages[0] for item in suite_items(builder, name, suite))
    for source in filter(None, [setup.data, *(measure.data for measure in setup.measures.values())]):
        data = None if isinstance(source, Recipe) else load_data(builder, source)
        if isinstance(data, Examples):
            yield from (next(iter(row.messages), None) for row in data.rows)
        else:
            yield None
