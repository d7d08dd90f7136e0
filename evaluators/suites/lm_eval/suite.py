"""Any task or group of lm-eval (Gao et al. 2023). The library builds the requests and scores the responses."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from importlib.metadata import version
from pathlib import Path
from threading import Lock
from typing import Annotated, Any, Self

from pydantic import Field

from evaluators.suites.lm_eval import requests
from evaluators.suites.lm_eval.requests import TaskRequest
from evaluators.suites.lm_eval.tasks import MetricTable, Task, Values, load, seeded_as_in_lm_eval
from sweeps.core import (
    UNKEYED,
    ChatFormat,
    Choices,
    Decoding,
    Feature,
    InputError,
    InteractiveSuite,
    Item,
    Message,
    Metric,
    Policy,
    Reply,
    UnitError,
    Verdict,
    digest,
    first_line,
    short_list,
)

_FEWSHOT_SEED = 1234
"""lm-eval's default."""
_tables: dict[tuple[str, str | None], MetricTable] = {}
_loading = Lock()


class LmEvalSuite(InteractiveSuite):
    """A task's own generation settings hold, and the sweep's `decoding` does not. The suite's is laid over them."""

    task: Annotated[str, Field(min_length=1)]
    """The name of a task, a group or a tag."""
    include_path: Annotated[str | None, UNKEYED] = None
    """A folder with more tasks' YAML files."""
    num_fewshot: Annotated[int, Field(ge=0)] | None = None
    """The number of few-shot examples. Default: the task's. As in lm-eval, a task that fixes it at 0 keeps that."""
    chat: bool = False
    """Use the model's chat template, with few-shot examples as turns, as lm-eval's `--apply_chat_template` does."""
    window_tokens: Annotated[int, Field(ge=1)] = 2048
    """For perplexity: a longer text is scored in windows of this many tokens. It is lm-eval's `max_length`."""
    allow_unsafe_code: Annotated[bool, UNKEYED] = False
    """Allow a task that runs the code which the model writes, with no sandbox."""

    def resolve(self, choices: Choices) -> Self:
        folder = Path(self.include_path).expanduser().absolute() if self.include_path else None
        if folder and not folder.is_dir():
            raise InputError(f"include_path is {folder}, which is no folder.")
        return super().resolve(choices).model_copy(update={"include_path": folder and str(folder)})

    def decoding_over(self, sweeps: Decoding) -> Decoding:
        return Decoding()  # each request has its own, in its item's payload

    def items(self) -> list[Item]:
        tasks = self._table(reload=True).tasks
        user_files = sorted(Path(self.include_path).rglob("*.py")) if self.include_path else []
        code = digest([version("lm_eval"), *(file.read_text("utf-8") for file in user_files)])
        items: list[Item] = []
        with seeded_as_in_lm_eval():
            for name, task in tasks.items():
                items += self._items_of(name, task, code)
        return items

    def metrics(self) -> list[Metric]:
        return list(self._table().metrics.values())

    def composites(self) -> dict[str, dict[str, Any]]:
        return self._table().composites

    def notes(self) -> list[str]:
        table = self._table()
        notes = []
        if table.refused:
            notes.append(f"{short_list(table.refused, 10)} is no mean of items, so it has no interval and is left out.")
        unapplied: set[str] = set()
        for task in table.tasks.values():
            if task.OUTPUT_TYPE == "generate_until" and task.config.generation_kwargs:
                unapplied |= requests.unapplied_settings(task.config.generation_kwargs)
        if unapplied:
            notes.append(f"the task's generation setting {short_list(sorted(unapplied), 10)} is not applied.")
        return notes

    def features(self, item: Item, decoding: Decoding) -> set[Feature]:
        features: set[Feature] = set()
        for request in requests.from_payload(item.payload):
            features |= request.features
        return features

    def prompts(self, item: Item, decoding: Decoding, chat: ChatFormat) -> list[tuple[list[int], int]]:
        prompts = []
        for request in requests.from_payload(item.payload):
            if request.decoding:
                task_decoding = Decoding(**request.decoding)
                prompts.append((chat.prompt_of(request.request(0), task_decoding), task_decoding.max_new_tokens))
            prompts += [(sequence.tokens, 1) for sequence in request.sequences(chat)]
        return prompts

    def decoding_of(self, item: Item, decoding: Decoding) -> Decoding:
        task_decoding = requests.from_payload(item.payload)[0].decoding
        return Decoding(**task_decoding) if task_decoding else decoding

    def payload_at_any_limit(self, item: Item) -> str:
        return requests.to_payload([request.without_limit() for request in requests.from_payload(item.payload)])

    def respond(self, items: Sequence[Item], seeds: Sequence[int], decoding: Decoding, policy: Policy) -> list[Reply]:
        return requests.answer([requests.from_payload(item.payload) for item in items], seeds, policy)

    def can_parse(self, item: Item, reply: Reply) -> bool:
        return self._table().can_parse(*_document(item), requests.responses_of(reply))

    def is_cut_off(self, item: Item, reply: Reply) -> bool:
        """A limit that the task states is part of it, once the answer has begun. lm-eval's default limit is not."""
        if not super().is_cut_off(item, reply):
            return False
        if reply.scratchpad and not reply.answer:
            return True
        task = self._table().tasks[_document(item)[0]]
        return self.decoding_of(item, Decoding()).max_new_tokens != requests.stated_limit(task.config.generation_kwargs)

    def score(self, item: Item, reply: Reply, verdict: Verdict) -> Values:
        if not (reply.details or requests.from_payload(item.payload)[0].decoding):
            raise UnitError(f"{self.task} scores log-probabilities, which a file of replies does not hold.")
        return self._table().values(*_document(item), requests.responses_of(reply))

    def _table(self, *, reload: bool = False) -> MetricTable:
        """The tasks are loaded once in each process that scores, and anew for each plan."""
        key = self.task, self.include_path
        with _loading:
            if reload or key not in _tables:
                loaded = load(*key)
                for name, task in loaded.tasks.items():
                    self._check(name, task)
                _tables[key] = MetricTable.of(self.task, loaded)
        if not _tables[key].metrics:
            refused = short_list(_tables[key].refused, 10)
            raise InputError(f"no metric of {self.task} is a mean of items ({refused}), so none can have an interval.")
        return _tables[key]

    def _check(self, name: str, task: Task) -> None:
        if getattr(task, "MULTIMODAL", False):
            raise InputError(f"the task {name} needs images or audio, and our engines take only text.")
        if getattr(task, "UNSAFE_CODE", False) and not self.allow_unsafe_code:
            raise InputError(f"the task {name} runs code that the model writes. To allow that, set allow_unsafe_code.")

    def _items_of(self, name: str, task: Task, code: str) -> Iterator[Item]:
        config = {
            key: value for key, value in task.dump_config().items() if not key.startswith(("dataset", "metadata"))
        }
        scoring = digest([code, re.sub("0x[0-9a-f]+", "", json.dumps(config, default=str))])
        if self.num_fewshot is not None and task.config.num_fewshot != 0:
            task.set_config("num_fewshot", self.num_fewshot)
        task.set_fewshot_seed(_FEWSHOT_SEED)
        chat = {"apply_chat_template": True, "fewshot_as_multiturn": True, "chat_template": requests.as_marked_turns}
        try:
            with redirect_stderr(io.StringIO()):  # its progress bar
                task.build_all_requests(**(chat if self.chat else {}))
        except Exception as error:
            raise InputError(f"lm-eval cannot build the requests of {name}: {first_line(error)}") from error
        by_document = defaultdict(list)
        for instance in task.instances:
            by_document[instance.doc_id].append(instance)
        for number, instances in by_document.items():
            asked = [TaskRequest.of(instance, self.decoding, self.window_tokens) for instance in instances]
            doc = instances[0].doc
            question = task.doc_to_text(doc)
            yield Item(
                id=str(number) if name == self.task else f"{name}/{number}",
                messages=asked[0].turns or [Message(role="user", content=str(asked[0].raw))],
                factors={} if name == self.task else {"task": name},
                reference=json.dumps({"task": name, "doc": doc, "scoring": scoring}, ensure_ascii=False, default=str),
                unwrapped=question if isinstance(question, str) and question.strip() else None,
                payload=requests.to_payload(asked),
            )


def _document(item: Item) -> tuple[str, Any]:
    """An item's task, and its document."""
    reference = json.loads(str(item.reference))
    return reference["task"], reference["doc"]
