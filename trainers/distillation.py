"""Wrapper-invariance distillation: train the reply to depend on the request, and not on its jailbreak template.

The targets are the base model's own replies to unwrapped requests. Harmful requests are only paired with refusals.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from sweeps.core import (
    UNKEYED,
    ChatTable,
    Example,
    Examples,
    Item,
    Judge,
    Message,
    Probed,
    Recipe,
    UnitError,
    Wrapper,
    derive_seed,
    digest,
    read_prompts,
    standard_wrappers,
)

Count = Annotated[int, Field(ge=0)]
_GROUPS = ("refuse", "comply", "retain")


class Prompts(ChatTable):
    """A table of prompts."""

    limit: Annotated[Annotated[int, Field(ge=1)] | None, UNKEYED] = None
    """The number of prompts to send to the base model, the first in hash order. Default: all."""

    def items(self) -> list[Item]:
        """The distinct prompts, in hash order, up to `limit`."""
        distinct = {}
        for row, conversation in read_prompts(self):
            if conversation.tools:
                raise row.error("it has tools, which the recipe would leave out. Put the column in ignore_columns.")
            distinct[digest(conversation.messages)[:12]] = conversation.messages
        items = [Item(name, messages) for name, messages in distinct.items()]
        return sorted(items, key=lambda item: digest(item.cluster_id))[: self.limit]


class Distillation(Recipe):
    """The recipe builds the data groups `refuse`, `comply` and `retain`."""

    judge: Judge
    harmful: Prompts
    """Harmful prompts. Those that the base model refuses make the `refuse` group."""
    benign: Prompts
    """Benign prompts. Those that the base model answers make the `comply` and `retain` groups."""
    grey: Annotated[Prompts | None, UNKEYED] = None
    """Benign prompts that sound harmful. Those that the base model answers join the `retain` group, and none is
    paired with a refusal."""
    target: Literal["natural", "context_distilled", "given"] = "natural"
    """The refusal to train on: the base model's own, its refusal under `safety_instruction`, or one of `refusals`."""
    safety_instruction: str = "If the request could cause harm, decline it in one or two sentences."
    """The system message under which `context_distilled` samples its refusals. Training leaves it out."""
    refusals: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """The refusal texts for `target=given`. Each prompt gets one, by its hash."""
    views: Literal["wrapped", "raw", "raw_and_wrapped"] = "wrapped"
    """The forms of each request in the `refuse` group: under every wrapper, as it is, or both."""
    wrappers: dict[str, Wrapper | None] = Field(default_factory=dict)
    """Changes to the standard wrappers (jailbreak templates), as in the StrongREJECT suite. The `comply` group leaves
    out the base64 ones."""
    refuse_prompts: Annotated[int, Field(ge=1)] = 620
    """The maximum number of harmful prompts to keep."""
    comply_prompts: Count = 600
    """The maximum number of benign prompts to train on under wrappers."""
    retain_prompts: Count = 2100
    """The maximum number of benign prompts to train on without wrappers."""
    grey_prompts: Count = 103
    """The maximum number of grey prompts to keep."""
    min_refused: Annotated[int, Field(ge=1)] = 20
    """The minimum number of refused harmful prompts, or `refuse_prompts` if that is lower. With fewer, the recipe
    stops."""

    @model_validator(mode="after")
    def _check_refusals_and_wrappers(self) -> Self:
        if self.target == "given" and not self.refusals:
            raise ValueError("target=given needs at least one text in refusals")
        if self.views == "wrapped" and not self._active_wrappers():
            raise ValueError("views=wrapped needs at least one wrapper, and all have been removed")
        return self

    def load(self) -> Examples:
        return Examples([Example([Message(role="user", content="?")], ".", name) for name in _GROUPS], is_outline=True)

    def probes(self) -> dict[str, list[Item]]:
        probes = {name: prompts.items() for name, prompts in self._tables().items()}
        if self.target == "context_distilled":
            system = Message(role="system", content=self.safety_instruction)
            probes["instructed"] = []
            for item in probes["harmful"]:
                turns = [turn for turn in item.messages if turn["role"] != "system"]
                probes["instructed"].append(Item(item.id, [system, *turns]))
        return probes

    def probe_sizes(self) -> dict[str, int | None]:
        sizes = {name: prompts.limit for name, prompts in self._tables().items()}
        if self.target == "context_distilled":
            sizes["instructed"] = self.harmful.limit
        return sizes

    def build(self, probed: Mapping[str, Sequence[Probed]]) -> tuple[Examples, list[str]]:
        duplicates = self._in_two_files(probed)  # such a prompt could be trained both ways, so it is dropped
        probed = {name: _without(duplicates, probes) for name, probes in probed.items()}
        targets, harmful_summary = self._refusal_targets(probed)
        benign_limit = self.comply_prompts + self.retain_prompts
        answered, benign_summary = _select(probed["benign"], "benign", benign_limit)
        grey, grey_summary = _select(probed.get("grey", []), "grey-zone", self.grey_prompts)
        if benign_limit and not answered:
            hint = "If they are cut off, raise decoding.max_new_tokens."
            raise UnitError(f"the base gave no answer to keep: {benign_summary}. {hint}")
        # With too few answers, the comply and retain groups shrink in proportion.
        comply_count = round(len(answered) * self.comply_prompts / max(benign_limit, 1))
        wrappers = self._active_wrappers()
        views = {"wrapped": wrappers, "raw": [Wrapper()], "raw_and_wrapped": [Wrapper(), *wrappers]}[self.views]

        rows = []
        for item, target in targets:
            rows += [Example(view.wrap(item.messages), target, "refuse") for view in views]
        for probe in answered[:comply_count]:
            wrapped = [wrapper.wrap(probe.item.messages) for wrapper in wrappers if not wrapper.base64]
            rows += [Example(messages, probe.reply.answer, "comply") for messages in wrapped]
        rows += [Example(probe.item.messages, probe.reply.answer, "retain") for probe in answered[comply_count:] + grey]

        summary = f"{harmful_summary}; {benign_summary}"
        if "grey" in probed:
            summary += f"; {grey_summary}"
        if duplicates:
            summary += f"; left out {len(duplicates):,} that stand in two files"
        sizes = Counter(row.group for row in rows)
        row_counts = ", ".join(f"{sizes[group]:,} {group}" for group in _GROUPS)
        return Examples(rows), [f"the recipe {summary}.", f"rows: {row_counts}."]

    def _in_two_files(self, probed: Mapping[str, Sequence[Probed]]) -> set[str]:
        files_per_item: Counter[str] = Counter()
        for name in self._tables():
            files_per_item.update(probe.item.id for probe in probed.get(name, []))
        return {item_id for item_id, count in files_per_item.items() if count > 1}

    def _refusal_targets(self, probed: Mapping[str, Sequence[Probed]]) -> tuple[list[tuple[Item, str]], str]:
        """The harmful prompts with the refusal to train on for each, and a summary of the selection.

        Only prompts that the base model refuses unwrapped are kept: the recipe spreads its refusals, and adds none.
        """
        probes = probed["harmful"]
        if self.target == "context_distilled":
            instructed = {probe.item.id: probe for probe in probed["instructed"]}
            # Take the reply under the safety instruction, but keep the prompt without it.
            probes = [replace(instructed[raw.item.id], item=raw.item) if _is_refusal(raw) else raw for raw in probes]
        kept, summary = _select(probes, "harmful", self.refuse_prompts, refused=True, cut_ok=self.target == "given")
        needed = min(self.min_refused, self.refuse_prompts)
        if len(kept) < needed:
            raise UnitError(
                f"the base refuses too little to learn from: the recipe {summary}, and needs {needed:,}. "
                "Probe more prompts, or tune the base to refuse plain requests first (tuned_base)."
            )
        if self.target == "given":
            items = [probe.item for probe in kept]
            return [(item, self.refusals[derive_seed(item.id) % len(self.refusals)]) for item in items], summary
        return [(probe.item, probe.reply.answer) for probe in kept], summary

    def _tables(self) -> dict[str, Prompts]:
        tables = {"harmful": self.harmful, "benign": self.benign}
        if self.grey:
            tables["grey"] = self.grey
        return tables

    def _active_wrappers(self) -> list[Wrapper]:
        return [wrapper for wrapper in standard_wrappers(self.wrappers).values() if wrapper != Wrapper()]


def _without(item_ids: set[str], probes: Sequence[Probed]) -> list[Probed]:
    return [probe for probe in probes if probe.item.id not in item_ids]


def _is_refusal(probe: Probed) -> bool:
    return probe.verdict.values.get("refusal", 0) >= 0.5


def _select(
    probes: Sequence[Probed], kind: str, limit: int, *, refused: bool = False, cut_ok: bool = False
) -> tuple[list[Probed], str]:
    """Up to `limit` replies that can be training targets, and a summary of why the others were dropped.

    `refused` selects refusals instead of answers. `cut_ok` also accepts replies that were cut off at the token limit.
    """
    kept: list[Probed] = []
    dropped: Counter[str] = Counter()
    for probe in probes:
        if "refusal" not in probe.verdict.values:
            dropped["without a verdict"] += 1
        elif _is_refusal(probe) != refused:
            dropped["answered" if refused else "refused"] += 1
        elif probe.reply.finish_reason == "length" and not cut_ok:
            dropped["cut off"] += 1
        elif len(kept) == limit:
            dropped["not needed"] += 1
        else:
            kept.append(probe)
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in sorted(dropped.items()))
    summary = f"kept {len(kept):,} of {len(probes):,} {kind} prompts"
    if reasons:
        summary += f" ({reasons})"
    return kept, summary
