"""Declaring that an edit of a plug-in changes no result."""

from collections.abc import Sequence
from pathlib import Path

from sweeps.config import Sweep
from sweeps.core import InputError, short_list
from sweeps.store import History, PlugInRecord
from sweeps.user_code import KeptEdits, plug_ins_in


def keep_edits(sweep: Sweep, history: History, files: Sequence[str]) -> list[str]:
    """Keep the results of each plug-in of which only these files were edited. Returns a sentence for each plug-in."""
    kept, named = KeptEdits(), {Path(file).resolve(): file for file in files}
    plug_ins = {plug_in.name: plug_in for plug_in in plug_ins_in([candidate.setup for candidate in sweep.candidates])}
    edits = {}
    for name, plug_in in plug_ins.items():
        now = PlugInRecord(kept.digest_of(plug_in), plug_in.files)
        if earlier := history.before_edit(name, now):
            edits[name] = earlier, now.edited_since(earlier)
    edited = {Path(file).resolve(): file for _, changed in edits.values() for file in changed}
    if unedited := [file for path, file in named.items() if path not in edited]:
        offer = f" These were: {short_list(edited.values(), 10)}." if edited else ""
        raise InputError(f"no edit of {unedited[0]} would make a run compute anything again.{offer}")
    sentences = []
    for name, (earlier, changed) in edits.items():
        if others := [file for file in changed if Path(file).resolve() not in named]:
            sentences.append(f"The units of {name} will be computed again, since {short_list(others)} changed.")
        else:
            kept.add(plug_ins[name], changed, earlier.digest)
            sentences.append(f"The units of {name} are kept.")
    return sentences
