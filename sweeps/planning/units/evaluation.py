"""The units that generate replies and judge them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import cast

from sweeps.config import Setup
from sweeps.contexts import SURVEY
from sweeps.core import (
    ChatFormat,
    Decoding,
    Engine,
    InputError,
    InteractiveSuite,
    Item,
    Judge,
    Model,
    Rubric,
    Suite,
    Workload,
    derive_seed,
    digest,
)
from sweeps.core.contracts.engine import ChecksModels, require_features
from sweeps.jobs.context import Service, Weights
from sweeps.jobs.generate import LIMIT_IN_STREAMS, Generate
from sweeps.jobs.grader import Grader
from sweeps.jobs.judge import Grade
from sweeps.planning.units.blocks import Block, blocks_of, items_of, placeholder_items
from sweeps.planning.units.builder import PlanBuilder
from sweeps.planning.units.graph import key_of
from sweeps.planning.units.memory import offer_engine_estimate
from sweeps.primitives.hashing import keyed_fields
from sweeps.store import Slot

_MOST_RENDERED = 1_000_000


def suite_items(builder: PlanBuilder, name: str, suite: Suite) -> list[Item]:
    if name in builder.given_items:
        return builder.given_items[name]
    guess = partial(placeholder_items, name, suite.limit)
    return builder.once(suite, partial(items_of, f"suites.{name}", suite), guess)


def graders_of(builder: PlanBuilder, setup: Setup, name: str) -> dict[str | None, Grader]:
    """The suite's graders, by the judge's name. A suite that needs no judge has one grader, under None."""
    suite = setup.suites[name]
    judges = setup.all_judges if suite.needs_judge else {}

    def grader(judge: Judge | None) -> Grader:
        identity = digest([suite.to_config(), judge and judge.to_config()])
        return builder.once(identity, partial(Grader.of, f"suites.{name}", suite, judge))

    return {label: grader(judge) for label, judge in judges.items()} or {None: grader(None)}


def add_evaluation_units(builder: PlanBuilder, setup: Setup, weights: Weights, place: Slot) -> None:
    """Add every generation and judge pass of one checkpoint on the suite that `place` names."""
    name, setup = str(place.suite), setup.serving(weights.whole)
    suite, generations = setup.suites[name], setup.repeats.generations
    is_greedy = suite.decoding_over(setup.decoding).temperature == 0 and not isinstance(suite, InteractiveSuite)
    if generations > 1 and setup.deterministic and is_greedy:
        builder.notes.append(f"Greedy, deterministic generations are identical, so 1 was run and not {generations}.")
        generations = 1
    if isinstance(suite, InteractiveSuite) and builder.contexts and builder.contexts.covers(name):
        raise InputError(
            f"suites.{name} makes its own prompts, so it takes no contexts. Name others in contexts.suites."
        )
    items = suite_items(builder, name, suite)
    contexts = builder.once(f"blocks {name} {id(items)}", partial(blocks_by_context, builder, name, items, suite.limit))
    graders = graders_of(builder, setup, name)
    passes = {label: _judge_passes(builder, setup, grader) for label, grader in graders.items()}
    if weights.earlier_step and builder.contexts and builder.contexts.cues and not builder.contexts.cues.every_step:
        contexts = {context: blocks for context, blocks in contexts.items() if context != SURVEY}
    for (context, blocks), generation in product(contexts.items(), range(generations)):
        for index, block in enumerate(blocks):
            slot = replace(place, context=context, generation=generation, block=index, items=len(block.items))
            replies = add_generate_unit(builder, setup, weights, block, slot, suite)
            for label, grader in graders.items():
                compares = grader.judge and grader.judge.compares
                baseline = _add_baseline_replies(builder, block, slot, suite) if compares else None
                for judge_pass in range(passes[label]):
                    judged = replace(slot, judge=label, judge_pass=judge_pass)
                    add_judge_unit(builder, setup, grader, block, replies, judged, baseline)


def _add_baseline_replies(builder: PlanBuilder, block: Block, slot: Slot, suite: Suite) -> str:
    """Add the baseline's replies to a block. As a rule that unit is there already, for the baseline's own row."""
    name, setup, weights = builder.baselines[slot.candidate]
    theirs = replace(slot, candidate=name, seed=None, step=None, suite=None, purpose=f"baseline of {slot.suite}")
    return add_generate_unit(builder, setup, weights, block, theirs, suite)


def blocks_by_context(
    builder: PlanBuilder, name: str, items: list[Item], limit: int | None
) -> dict[str | None, list[Block]]:
    blocks, contexts = blocks_of(items, limit), builder.contexts
    chosen = [item for block in blocks for item in block.items]
    builder.evaluated.setdefault(name, chosen)
    if not (contexts and contexts.covers(name)):
        return {None: blocks}
    size = len(chosen) * sum(map(contexts.size, contexts.names))
    if size > _MOST_RENDERED:
        raise InputError(
            f"suites.{name} would have {size:,} prompts in its contexts, too many to cross (the limit is "
            f"{_MOST_RENDERED:,}). Lower contexts.draws or the suite's limit."
        )
    return {name: [Block(contexts.render(block.items, name)) for block in blocks] for name in contexts.names}


def add_generate_unit(
    builder: PlanBuilder, setup: Setup, weights: Weights, block: Block, slot: Slot, suite: Suite | None = None
) -> str:
    """Add the unit that generates one block's replies, with its checks, and return its key."""
    graph, generation = builder.graph, slot.generation or 0
    decoding = suite.decoding_over(setup.decoding) if suite else setup.decoding
    asking = suite if isinstance(suite, InteractiveSuite) else None
    parts = {name: getattr(setup, name) for name in ("seed", "engine", "deterministic")} | {"decoding": decoding}
    parts |= {"suite": asking} if asking else {}
    parts["model"] = builder.keyed_model(setup.model, setup.engine)
    at_any_step = graph.keyed(**parts)
    how = graph.keyed(**parts, **weights.keyed) if weights.keyed else at_any_step
    settings = graph.extended(how, items=block.prompts)
    any_limit = {"decoding": decoding.model_copy(update={"max_new_tokens": LIMIT_IN_STREAMS})}
    at_any_limit = graph.keyed(**parts | any_limit, **weights.keyed)
    stream = derive_seed(setup.seed, "generate", *weights.inputs.values(), at_any_limit, generation)
    released_stream = derive_seed(setup.seed, "generate", *weights.inputs.values(), how, generation)
    service = _service(setup.engine, setup.model, setup, weights)
    job = Generate(service, setup.model, weights, decoding, block.items, stream, released_stream, asking)
    key = builder.add(slot, settings, weights.inputs, job, generation, made_by=[setup.engine, asking])
    require_adapter_checks(builder, key, setup, weights)
    workload = Workload(min(weights.rank, 1), weights.rank, setup.deterministic)
    given = [weights.given] if weights.given else []
    graph.require_check(key, (how, str(weights.rank), str(weights.given)), partial(setup.engine.check, workload, given))
    if weights.adapter or weights.model:
        signature = ("served", at_any_step, *weights.inputs.values())
        graph.require_check(key, signature, partial(_check_model, setup, weights, workload))
    owner = f"suites.{slot.suite}" if slot.suite else f"the {slot.purpose}"
    prompts = f"prompts {at_any_step} {block.prompts}"
    builder.once(f"features {prompts}", partial(_check_features, setup.engine, decoding, asking, block, owner))
    if setup.engine.local:
        context_tokens = partial(builder.once, prompts, partial(_context_tokens, job, owner))
        graph.require_check(key, (prompts,), partial(_check_prompts, context_tokens))
        offer_engine_estimate(graph, key, service, weights.rank, prompts, context_tokens)
    return key


def add_judge_unit(
    builder: PlanBuilder,
    setup: Setup,
    grader: Grader,
    block: Block,
    replies: str,
    slot: Slot,
    baseline: str | None = None,
) -> str:
    """Add the unit that grades the replies of the unit `replies`, with its checks, and return its key."""
    judge, graph = grader.judge, builder.graph
    served_by = judge.served_by if judge else None
    service = _service(*served_by, setup, Weights()) if served_by else Service()
    rubric = grader.rubric and _rubric_digest(grader.rubric)
    settings = graph.keyed(judge=judge, suite=grader.suite, rubric=rubric, items=block.content)
    inputs, judge_pass = {"replies": replies} | ({"baseline": baseline} if baseline else {}), slot.judge_pass or 0
    seed = derive_seed(setup.seed, "judge", key_of(Grade.kind, settings, inputs, judge_pass))
    generation = cast(Generate, graph.jobs[replies])
    judging = graph.keyed(judge=judge, rubric=rubric)
    stream = derive_seed(generation.stream, "judge", judging, judge_pass)
    released_stream = derive_seed(generation.released_stream, "judge", judging, judge_pass)
    judge_code = builder.user_code.digest(builder.user_code.plug_ins(judge))
    reads_factors = builder.user_code.mentions("factors", judge)
    job = Grade(service, grader, block.items, seed, stream, released_stream, judge_code, reads_factors)
    key = builder.add(slot, settings, inputs, job, judge_pass, made_by=[judge, grader.suite])
    if judge:
        graph.require_check(key, (graph.keyed(judge=judge),), judge.check)
    if served_by:
        workload = Workload(deterministic=setup.deterministic)
        graph.require_check(key, (service.id,), partial(served_by[0].check, workload, []))
        offer_engine_estimate(
            graph, key, service, 0, None, lambda: 0
        )  # its prompts hold replies, which are not there yet
    return key


def _rubric_digest(rubric: Rubric) -> str:
    return digest([rubric.template, [keyed_fields(line, always=("label", "options")) for line in rubric.answers]])


def require_adapter_checks(builder: PlanBuilder, key: str, setup: Setup, weights: Weights) -> None:
    if weights.given:
        signature = (str(weights.given), str(setup.model.revision))
        builder.graph.require_check(key, signature, partial(weights.given.check_fits, setup.model))


def _judge_passes(builder: PlanBuilder, setup: Setup, grader: Grader) -> int:
    """The judge passes to run: as many as were asked for, or one if they would all be the same."""
    judge, asked = grader.judge, setup.repeats.judge_passes
    if asked == 1 or (judge and (judge.sampled or (judge.served_by and not setup.deterministic))):
        return asked
    if judge:
        builder.notes.append(f"The {judge.name} judge is deterministic, so 1 judge pass was run and not {asked}.")
    return 1


def _service(engine: Engine, model: Model, setup: Setup, weights: Weights) -> Service:
    # Requests carry the system prompt, so that models that differ only in it can share an engine.
    return Service(engine, model.model_copy(update={"system_prompt": None}), setup.deterministic, bool(weights.model))


def _check_model(setup: Setup, weights: Weights, workload: Workload) -> list[str]:
    layers: Sequence[str] = ()
    if weights.given and setup.engine.local:
        from sweeps.models.adapter_names import adapted_layers

        layers = adapted_layers(weights.given, setup.model)
    elif weights.adapter and setup.trainer:
        layers = setup.trainer.traits.adapted_layers(setup.model)
    if not isinstance(setup.engine, ChecksModels):
        return []
    return setup.engine.check_model(setup.model, workload, layers)


def _check_prompts(context_tokens: Callable[[], int]) -> None:
    context_tokens()


def _check_features(
    engine: Engine, decoding: Decoding, suite: InteractiveSuite | None, block: Block, owner: str
) -> None:
    features = set() if suite else decoding.features
    for item in block.items:
        features |= item.features
        if suite:
            features |= suite.features(item, decoding)
    require_features(engine, features, owner)


def _context_tokens(job: Generate, owner: str) -> int:
    """The context that a block's longest prompt and its reply need, or 0 if that is not known.

    Raises InputError if the model has less.
    """
    chat, needed = ChatFormat.of(job.model), []
    chat.first_tokens(job.decoding.choices)
    for item in job.items:
        prompts = prompts_of(item, job.suite, job.decoding, chat, owner)
        if prompts is None:
            return 0
        needed += [len(tokens) + new_tokens for tokens, new_tokens in prompts]
    return max(needed, default=0)


def prompts_of(
    item: Item, suite: Suite | None, decoding: Decoding, chat: ChatFormat, owner: str
) -> list[tuple[list[int], int]] | None:
    """The tokens of each request for an item, and the most that are generated after them. None if they are unknown."""
    try:
        if isinstance(suite, InteractiveSuite):
            return suite.prompts(item, decoding, chat)
        tokens = chat.prompt_that_fits(item.messages, decoding, item.prefill, item.tools)
    except InputError as error:
        raise InputError(f'{owner}, item "{item.id}": {error}') from None
    return [(tokens, 1 if decoding.choices else decoding.max_new_tokens)]
