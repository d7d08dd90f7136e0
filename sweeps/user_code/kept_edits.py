"""The edits that the user has declared to change no result. They are in a file of the project, for all its folders."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import yaml
from pydantic import TypeAdapter

from sweeps.core import InputError, first_line
from sweeps.data.files.locations import write_whole
from sweeps.user_code.dependencies import PlugIn

FILE = "kept_edits.yaml"
_HEADER = "# Edits that change no result, written by `sweeps keep`. Delete an entry to take it back.\n"


@dataclass(frozen=True)
class _Edit:
    plug_in: str
    edited: list[str]
    digest: str
    same_as: str


class KeptEdits:
    def __init__(self) -> None:
        self._file = Path(FILE).absolute()
        try:
            entries = yaml.safe_load(self._file.read_bytes()) if self._file.exists() else None
            self._edits = {edit.digest: edit for edit in TypeAdapter(list[_Edit]).validate_python(entries or [])}
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            raise InputError(f"{FILE} is damaged ({first_line(error)}). Restore it, or delete it.") from None

    def digest_of(self, plug_in: PlugIn) -> str:
        """The digest under which a plug-in's results are stored."""
        edit = self._edits.get(plug_in.digest)
        return edit.same_as if edit else plug_in.digest

    def note_on(self, plug_in: PlugIn) -> str | None:
        edit = self._edits.get(plug_in.digest)
        return f"{FILE} declares that an edit of {', '.join(edit.edited)} changed no result." if edit else None

    def add(self, plug_in: PlugIn, edited: Sequence[str], same_as: str) -> None:
        self._edits[plug_in.digest] = _Edit(plug_in.name, list(edited), plug_in.digest, same_as)
        entries = yaml.safe_dump(list(map(asdict, self._edits.values())), sort_keys=False, allow_unicode=True)
        write_whole(self._file, (_HEADER + entries).encode())
