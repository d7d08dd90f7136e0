"""Taking local paths and the names of hosts out of what a results folder holds."""

import getpass
import re
import socket
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar, cast

import yaml

from sweeps.config.sources import scalars_in
from sweeps.data.files.locations import BUILT_IN_CONF
from sweeps.primitives.secrets import redacted
from sweeps.results import Results
from sweeps.store.project import Project

T = TypeVar("T")

_HIDDEN = "/local"
_WHOLE_PATH = re.compile(r"/[^\n:]+")
_PATH_IN_TEXT = re.compile(r"""(?<![\w.:/}~<*-])/[\w.@+-]+(?:/[^\s/'",;:)\]]+)+""")
_OF_NOBODY = {"root", "user", "admin", "ubuntu", "runner", "localhost"}
_SHORTEST_NAME = 3


class LocalNames:
    """Each local folder that a run names gets a number, as in `/local/1`. The last part of a path stays."""

    def __init__(self, results: Results, project: Project | None, others: Collection[str] = ()) -> None:
        """`others` are more folders to hide."""
        folders = [results.run.folder.absolute, *others, str(Path.cwd()), str(Path.home())]
        folders += [sys.prefix, str(BUILT_IN_CONF.parent)]
        paths = _paths_among(results.run.config)
        written = _paths_among([text.partition("=")[2].strip("'\"") for text in results.record.arguments])
        if project:
            folders.append(project.root)
            paths += _paths_among([list(project.moved), [file.origin for file in project.files.values()]])
            written += _paths_among([_values_in(project.configs), list(project.variables.values())])
        self._stand_ins = _stand_ins(folders, paths, written)
        starts = "|".join(map(re.escape, sorted(self._stand_ins, key=len, reverse=True)))
        self._start = re.compile(rf"(?:(?<![\w./}}-])|(?<=file://)|(?<=\\n))(?:{starts})(?![\w-])")
        hosts = [socket.gethostname(), *(manifest.worker.rpartition(":")[0] for manifest in results.manifests.values())]
        self._hosts = {host: f"host{number}" for number, host in enumerate(dict.fromkeys(hosts)) if host}
        self._people = _user_names([*folders, *paths])

    def hidden(self, value: T) -> T:
        """Text or plain data without local folders, hosts in addresses, and secrets."""
        if isinstance(value, Mapping):
            return cast(T, {self.hidden(key): self.hidden(member) for key, member in value.items()})
        if isinstance(value, list):
            return cast(T, list(map(self.hidden, value)))
        if not isinstance(value, str):
            return value
        text = self._start.sub(lambda match: self._stand_ins[match[0]], redacted(value))
        for host, stand_in in self._hosts.items():
            if host != "localhost" and f"//{host}" in text:
                text = re.sub(rf"//{re.escape(host)}(?![\w-])", f"//{stand_in}", text)
        return cast(T, text)

    def in_message(self, text: str) -> str:
        """`hidden` for a note or an error, which may name any path or host, and which nothing is computed from."""

        def last_part(match: re.Match[str]) -> str:
            return match[0] if match[0].startswith(f"{_HIDDEN}/") else f"{_HIDDEN}/{match[0].rpartition('/')[2]}"

        text = _PATH_IN_TEXT.sub(last_part, self.hidden(text))
        for host, stand_in in self._hosts.items():
            text = re.sub(rf"(?<![\w-]){re.escape(host)}(?![\w-])", stand_in, text)
        return text

    def worker(self, worker: str) -> str:
        host, _, process = worker.rpartition(":")
        return f"{self._hosts.get(host, '')}:{process}"

    def left_in(self, content: bytes) -> list[str]:
        """The names of users and hosts that stand in a file as words. To replace one could change what it means."""
        names = sorted({*self._people, *self._hosts} - _OF_NOBODY)
        present = [name for name in names if len(name) >= _SHORTEST_NAME and name.encode() in content]
        return [name for name in present if re.search(rb"\b%b\b" % re.escape(name.encode()), content)]


def _stand_ins(folders: Collection[str], paths: Collection[str], written: Collection[str]) -> dict[str, str]:
    """What replaces each start of a path.

    A config may build a path on a folder that it has `written`, as in `${root}/a/b.csv`. No longer start is then
    replaced, so that the config still gives the path that the records have.
    """
    roots = [root for root in written if any(path.startswith(f"{root}/") for path in paths)]
    parents = [str(PurePosixPath(path).parent) for path in [*paths, *written]]
    stand_ins: dict[str, str] = {}
    for start in dict.fromkeys([*roots, *folders, *parents]):
        is_specific = start.count("/") > 1 or (start in folders and start != "/")
        if is_specific and not any(start.startswith(f"{root}/") for root in roots):
            stand_ins[start] = f"{_HIDDEN}/{len(stand_ins) + 1}"
    for path in paths:  # its folder, such as /tmp, could stand in any text
        if path.count("/") == 2 and not any(f"{path}/".startswith(f"{start}/") for start in stand_ins):
            stand_ins[path] = f"{_HIDDEN}/{len(stand_ins) + 1}/{path.rpartition('/')[2]}"
    return stand_ins


def _paths_among(value: Any) -> list[str]:
    """The texts within plain data that are absolute paths with a folder."""
    if isinstance(value, Mapping):
        return _paths_among(list(value.values()))
    if isinstance(value, list):
        return list(dict.fromkeys(path for member in value for path in _paths_among(member)))
    is_path = isinstance(value, str) and _WHOLE_PATH.fullmatch(value) and value.rstrip("/").count("/") > 1
    return [value.rstrip("/")] if is_path and not value.startswith(f"{_HIDDEN}/") else []


def _values_in(configs: Mapping[str, str]) -> list[str]:
    def values(text: str) -> Iterator[str]:
        with suppress(yaml.YAMLError):
            yield from (node.value for _, node in scalars_in(yaml.compose(text, yaml.SafeLoader)))

    return [value for text in configs.values() for value in values(text)]


def _user_names(paths: Collection[str]) -> set[str]:
    names = {match[1] for path in paths if (match := re.match(r"/(?:home|Users)/([^/]+)", path))}
    with suppress(OSError, KeyError):  # a container's user may have no name
        names.add(getpass.getuser())
    return names
