"""The edits that the user has declared to change no result. They are in a file of the project, for all its folders."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import yaml
from pydantic import TypeAdapter

from sweeps.core import InputError, first_line
from sweeps.data.files.locations import write_whole
from sweeps.user_code.plug_ins import PlugIn

KEPT_EDITS = "kept_edits.yaml"
_HEADER = "# Edits that change no result, written by `sweeps keep`. Delete an entry to take it back.\n"


@dataclass(frozen=True)
class _Edit:
    plug_in: str
    edited: list[str]
    digest: str
    """The digest of the plug-in's code after the edit, or the state of the one file that it reads."""
    same_as: str


class KeptEdits:
    def __init__(self) -> None:
        self._file = Path(KEPT_EDITS).absolute()
        try:
            entries = yaml.safe_load(self._file.read_bytes()) if self._file.exists() else None
            self._edits = TypeAdapter(list[_Edit]).validate_python(entries or [])
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            raise InputError(f"{KEPT_EDITS} is damaged ({first_line(error)}). Restore it, or delete it.") from None
        self._used: dict[str, None] = {}

    def digest_of(self, plug_in: PlugIn) -> str:
        """The digest under which the results of a plug-in's code are stored."""
        return self._earlier([edit for edit in self._edits if edit.digest == plug_in.digest]) or plug_in.digest

    def state_of(self, file: str, state: str) -> str:
        """The state that a file counts as having."""
        return self._earlier([edit for edit in self._edits if (edit.edited, edit.digest) == ([file], state)]) or state

    def named_states(self, plug_in: PlugIn) -> dict[str, str]:
        """The state that each of a plug-in's named files counts as having, by its path."""
        return {file: self.state_of(file, state) for file, state in plug_in.named_states.items()}

    def identity_of(self, plug_ins: Iterable[PlugIn]) -> list[str]:
        """What a judge's audit holds for, besides its settings: the code and the named files of its plug-ins."""
        identity = []
        for plug_in in plug_ins:
            identity += [self.digest_of(plug_in), *self.named_states(plug_in).values()]
        return identity

    @property
    def notes(self) -> list[str]:
        """A sentence for each declaration that has been relied on."""
        return [f"{KEPT_EDITS} declares that an edit of {files} changed no result." for files in sorted(self._used)]

    def add(self, plug_in: str, edited: Sequence[str], digest: str, same_as: str) -> None:
        self._edits.append(_Edit(plug_in, list(edited), digest, same_as))
        entries = yaml.safe_dump(list(map(asdict, self._edits)), sort_keys=False, allow_unicode=True)
        write_whole(self._file, (_HEADER + entries).encode())

    def _earlier(self, edits: Sequence[_Edit]) -> str | None:
        if not edits:
            return None
        self._used[", ".join(edits[-1].edited)] = None
        return edits[-1].same_as
