"""A candidate's rows as they will be trained, and its prompts as they will be sent. Needs no weights and no Ray."""

import heapq
import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain

from sweeps.config import Candidate, Setup, Sweep, find_own_modules, load_sweep
from sweeps.core import Choices, Examples, Hardware, Item, Recipe, TokenizedRows, TokenSequence
from sweeps.data.files.locations import downloading_once
from sweeps.data.tables.notices import collecting_summaries, warnings_of
from sweeps.models.chat import ChatFormat, with_system_prompt
from sweeps.observer import Observer
from sweeps.planning.units.builder import PlanBuilder, UserCode
from sweeps.planning.units.checks import check_prompt_settings, check_template_settings
from sweeps.planning.units.data import load_data
from sweeps.planning.units.evaluation import blocks_by_context, prompts_of, suite_items
from sweeps.planning.units.training import drop_leaked_examples
from sweeps.primitives.names import candidate_named
from sweeps.primitives.secrets import redacted
from sweeps.primitives.text import short_list
from sweeps.report.views.preview import GroupCounts, Piece, Preview, ShownExample, ShownPrompt, SuiteCounts
from sweeps.store import Folder, Run


def preview(arguments: Sequence[str], name: str | None, limit: int | None, observer: Observer) -> Preview:
    """`sweeps preview` for the candidate of this name. It shows `limit` rows of each group and of each suite."""
    find_own_modules(observer.warning)
    sweep = load_sweep(arguments)
    last_run = Run.latest(Folder(sweep.out))  # for the revisions that it pinned; no hardware changes a token
    choices = Choices(last_run.record.choices if last_run else {}, lambda: Hardware(False, False, False))
    candidate = _chosen(sweep, name)
    setup = candidate.setup.resolve(choices)
    shown = Preview(candidate.name, setup.model.name)
    builder = PlanBuilder(sweep, UserCode())
    with downloading_once(), collecting_summaries() as tables:
        check_prompt_settings(builder, replace(sweep, candidates=[replace(candidate, setup=setup)]))
        check_template_settings(setup)
        _add_examples(shown, builder, setup, limit)
        for suite in setup.suites:
            _add_prompts(shown, builder, setup, suite, limit)
    shown.tables += [asdict(table) for table in tables if table.rows]
    shown.warnings[:0] = warnings_of(tables)
    shown.notes += builder.notes
    others = [other.name for other in sweep.candidates if _differs(other.setup, candidate.setup)]
    if others:
        shown.notes.append(f"The rows or prompts of {short_list(others)} may differ: see them with --candidate NAME.")
    return shown


def _chosen(sweep: Sweep, name: str | None) -> Candidate:
    by_name = {candidate.name: candidate for candidate in sweep.candidates}
    if name is None:
        return next((candidate for candidate in sweep.candidates if candidate.setup.trains), sweep.candidates[0])
    return by_name[candidate_named(name, by_name)]


def _differs(other: Setup, shown: Setup) -> bool:
    if (other.model, other.suites) != (shown.model, shown.suites):
        return True
    if not (other.trainer and shown.trainer):
        return False
    has_other_limit = other.trainer.traits.max_example_tokens != shown.trainer.traits.max_example_tokens
    return has_other_limit or other.data != shown.data


def _add_examples(shown: Preview, builder: PlanBuilder, setup: Setup, limit: int | None) -> None:
    if not (setup.trains and setup.trainer and setup.data):
        return
    if isinstance(setup.data, Recipe):
        shown.notes.append("The training rows come from the base's own replies, so only a run can make them.")
        return
    examples = drop_leaked_examples(builder, setup, load_data(builder, setup.data))
    if not isinstance(examples, Examples):
        shown.notes.append("The trainer's data is not text.")
        return
    shown.warnings += setup.trainer.check(setup.model, examples)
    rows = TokenizedRows(examples, setup.model, setup.trainer.traits.max_example_tokens or sys.maxsize)
    chat = ChatFormat.of(setup.model)
    given_rows = Counter(example.group for example in examples.rows)
    config_order = [*getattr(setup.data, "groups", ()), *rows.group_names]
    for group in sorted(rows.group_names, key=config_order.index):
        places = (rows.groups == rows.group_names.index(group)).nonzero()[0].tolist()
        shown.groups.append(_group_counts(rows, places, group, given_rows[group]))
        origins = ((examples.rows[rows.places[place]].origin or ("", 0), place) for place in places)
        for (file, number), place in heapq.nsmallest(limit or len(places), origins):
            sequences = [_pieces(chat, sequence) for sequence in rows[place].sequences]
            rejected = [_pieces(chat, sequence) for sequence in rows[place].rejected]
            is_truncated = bool(rows.is_truncated[place])
            shown.examples.append(ShownExample(group, file, number, sequences, is_truncated, rejected))


def _group_counts(rows: TokenizedRows, places: list[int], group: str, given_rows: int) -> GroupCounts:
    tokens = 0
    trained_tokens = 0
    for place in places:
        row = rows[place]
        tokens += sum(len(sequence.tokens) for sequence in row.sequences + row.rejected)
        trained_tokens += row.trained_tokens
    truncated = int(rows.is_truncated[places].sum())
    dropped = given_rows - len(places)
    return GroupCounts(group, len(places), tokens, trained_tokens, truncated, dropped)


def _pieces(chat: ChatFormat, sequence: TokenSequence) -> list[Piece]:
    """A sequence's trained and untrained text. Each piece is decoded with all before it, to keep its first space."""
    pieces = []
    before = ""
    for start, end in sequence.spans:
        for boundary, is_trained in ((start, False), (end, True)):
            text = chat.decode(sequence.tokens[:boundary])
            pieces.append(Piece(redacted(text[len(before) :]), is_trained))
            before = text
    return pieces


def _add_prompts(shown: Preview, builder: PlanBuilder, setup: Setup, name: str, limit: int | None) -> None:
    suite = setup.suites[name]
    items = suite_items(builder, name, suite)
    place_in_file = {item.id: place for place, item in enumerate(items)}

    def in_file_order(item: Item) -> int:
        return place_in_file[item.id if item.id in place_in_file else item.id.rpartition("/")[0]]

    lengths = []
    for context, blocks in blocks_by_context(builder, name, suite).items():
        in_context = chain.from_iterable(block.items for block in blocks)
        for place, item in enumerate(sorted(in_context, key=in_file_order)):
            text, length = _as_sent(setup, name, item)
            lengths.append(length)
            if limit is None or place < limit:
                shown.prompts.append(ShownPrompt(name, item.id, redacted(text), context))
    tokens = sum(lengths) if setup.engine.local else None
    shown.suites.append(SuiteCounts(name, len(lengths), tokens, max(lengths) or None))


def _as_sent(setup: Setup, suite: str, item: Item) -> tuple[str, int]:
    """The prompt and its length in tokens. A hosted model's template and tokenizer are not known here."""
    if not setup.engine.local:
        tools = {"tools": item.tools} if item.tools else {}
        return json.dumps({"messages": with_system_prompt(item.messages, setup.model)} | tools, ensure_ascii=False), 0
    chat = ChatFormat.of(setup.model)
    settings = setup.suites[suite]
    prompts = prompts_of(item, settings, settings.decoding_over(setup.decoding), chat, f"suites.{suite}")
    tokens = prompts[0][0] if prompts else chat.prompt(item.messages)
    return chat.decode(tokens), len(tokens)
