"""`--runs`: the candidate, seed, step or generation that a path or a model's name spells out."""

import re
from pathlib import Path

from sweeps.core import InputError, suggest
from sweeps.data.files import formats

_FIELDS = {"candidate": r"[^/]+", "seed": r"\d+", "step": r"\d+", "generation": r"[^/]+"}


class RunPattern:
    """A pattern such as `{candidate}-seed{seed}`, in which `*` stands for any text without a slash."""

    def __init__(self, text: str) -> None:
        self.text = text
        parts = re.split(r"\{(\w*)\}", text)
        fields = parts[1::2]
        if unknown := [name for name in fields if name not in _FIELDS]:
            raise InputError(f"--runs has the field {{{unknown[0]}}}. {suggest(unknown[0], _FIELDS)}")
        if not fields or len(set(fields)) < len(fields):
            raise InputError(f"--runs {text} must name one field or more, each once, as in '{{candidate}}-s{{seed}}'.")
        parts[0::2] = ["[^/]*?".join(map(re.escape, literal.split("*"))) for literal in parts[0::2]]
        parts[1::2] = [
            f"(?<!\\d)(?P<{name}>{_FIELDS[name]})" if _FIELDS[name] == r"\d+" else f"(?P<{name}>{_FIELDS[name]})"
            for name in fields
        ]
        # It matches whole parts of a path, and the last such parts.
        self._regex = re.compile(rf"(?:.*/)?{''.join(parts)}(?:/.*)?")

    def match(self, model: str | None, file: str) -> dict[str, str] | None:
        """The fields in the model's name, or else in the file's path, with or without its ending."""
        path = Path(file)
        for name in (model or "", (path.parent / formats.stem_of(file)).as_posix(), path.as_posix()):
            if found := self._regex.fullmatch(name):
                return found.groupdict()
        return None
