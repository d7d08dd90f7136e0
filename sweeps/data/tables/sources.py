"""The files behind a table's `path`: a file, a glob, a folder of shards, a `datasets` folder or a Hub data set."""

import glob
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sweeps.data.files import formats
from sweeps.data.files.cache import cached_folder
from sweeps.data.files.formats import SourceFile
from sweeps.data.files.locations import is_local
from sweeps.data.tables.notices import Hints
from sweeps.primitives.errors import InputError, UnreachableError
from sweeps.primitives.text import first_line, short_list

HUB = "hf://datasets/"
_HUB_NAME = re.compile(rf"(?:{HUB})?(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^/]+))?")
_NO_DATA = ("dataset_info.json", "dataset_infos.json", "config.json")

Splits = dict[str, list[str]]
"""The locations of each split's files."""


@dataclass(frozen=True)
class DatasetChoice:
    """Which part of a data set is read."""

    config: str | None
    split: str | None
    usual_split: str
    """The split to take of several, if none is named."""


def hub_name(path: str) -> tuple[str, str | None] | None:
    """The data set and revision that a path names. None if it is, or was meant as, something on this machine."""
    match = _HUB_NAME.fullmatch(path)
    if not match:
        return None
    if not path.startswith(HUB) and (formats.is_table(path) or Path(path.partition("/")[0]).exists()):
        return None
    return match["name"], match["revision"]


def hub_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    try:
        return str(HfApi().dataset_info(name, revision=revision, timeout=60).sha)
    except Exception as error:
        raise _unreachable(name, error) from error


def files_of(
    path: str, revision: str | None, choice: DatasetChoice, hints: Hints
) -> tuple[list[SourceFile], list[str]]:
    """The files in order, and warnings about what is left out."""
    local = Path(path).expanduser()
    warnings: list[str] = []
    if hub := hub_name(path):
        name, revision_in_path = hub
        commit = hub_commit(name, revision or revision_in_path)
        splits = _hub_splits(name, commit, choice.config, hints)
    elif revision:
        raise InputError(f"{path} is no Hub data set, so it has no revision. {hints.add('dataset_revision', None)}")
    elif is_local(path) and local.is_dir():
        splits = _folder_splits(local, choice.config, hints, warnings)
    elif choice.config or choice.split:
        setting = "dataset_config" if choice.config else "dataset_split"
        raise InputError(f"{path} is no folder or Hub data set, so it has no parts. {hints.add(setting, None)}")
    elif is_local(path) and not local.exists() and glob.has_magic(path):
        matches = glob.glob(str(local), recursive=True)  # noqa: PTH207
        splits = {"all": sorted(name for name in matches if Path(name).is_file())}
        if not splits["all"]:
            raise InputError(f"no file matches {path}.")
    else:
        splits = {"all": [path]}
    split = _chosen_split(path, splits, choice, hints)
    if choice.split is None and len(splits) > 1:
        other = next(name for name in splits if name != split)
        offer = hints.add("dataset_split", other, f"For {other}")
        warnings.append(f"{path} has the splits {short_list(splits, 10)}, and {split} is read. {offer}")
    return [SourceFile.at(location) for location in splits[split]], warnings


def _chosen_split(path: str, splits: Splits, choice: DatasetChoice, hints: Hints) -> str:
    first = next(iter(splits))
    if not choice.split and len(splits) == 1:
        return first
    wanted = choice.split or choice.usual_split
    if wanted in splits:
        return wanted
    likely = next((name for name in splits if wanted in name), first)
    problem = f"has no split {choice.split}. It has" if choice.split else "has the splits"
    hint = hints.add("dataset_split", likely, f"For {likely}")
    raise InputError(f"{path} {problem} {short_list(splits, 20)}. {hint}")


def _folder_splits(folder: Path, config: str | None, hints: Hints, warnings: list[str]) -> Splits:
    """Splits are found as `datasets` finds them: in a saved data set, in a README's header, or by files' names."""
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        return _saved_splits(folder)
    tables = sorted(str(file) for file in folder.rglob("*") if _is_shard(file.relative_to(folder)) and file.is_file())
    if not tables:
        raise InputError(f"the folder {folder} holds no file whose name ends in {formats.ENDINGS}.")
    readme = folder / "README.md"
    if config or (readme.is_file() and re.search(rb"^configs:", readme.read_bytes(), re.MULTILINE)):
        return _builder_splits(str(folder), None, config, hints)
    splits = _splits_by_name(folder, tables)
    if len(splits) <= 1 and splits.keys().isdisjoint({"test", "validation"}):
        return {"train": tables}
    if strays := sorted(set(tables).difference(*splits.values())):
        warnings.append(f"{folder}: {short_list(Path(file).name for file in strays)} is in no split, and is not read.")
    return splits


def _saved_splits(folder: Path) -> Splits:
    """The splits of what `save_to_disk` wrote."""
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder))
    except Exception as error:
        raise InputError(f"{folder} is not a whole saved data set: {first_line(error)}") from error
    parts = saved if isinstance(saved, Mapping) else {"train": saved}
    splits = {}
    for name, part in parts.items():
        splits[str(name)] = [file["filename"] for file in part.cache_files]
    return splits


def _splits_by_name(folder: Path, tables: list[str]) -> Splits:
    from datasets.data_files import get_data_patterns, resolve_pattern

    splits = {}
    for name, patterns in get_data_patterns(str(folder)).items():
        matches = set()
        for pattern in patterns:
            with suppress(FileNotFoundError):
                matches.update(resolve_pattern(pattern, str(folder)))
        if files := [file for file in tables if file in matches]:
            splits[str(name)] = files
    return splits


def _is_shard(file: Path) -> bool:
    is_hidden = any(part.startswith((".", "_", "~$")) for part in file.parts)
    return formats.is_table(file.name) and file.name not in _NO_DATA and not is_hidden


def _hub_splits(name: str, commit: str, config: str | None, hints: Hints) -> Splits:
    """The splits of a Hub data set. The listing is cached, so a pinned data set then needs no network."""

    def write_listing(folder: Path) -> None:
        (folder / "splits.json").write_text(json.dumps(_builder_splits(name, commit, config, hints)))

    listing = cached_folder("hub", [name, commit, config], write_listing)
    splits: Splits = json.loads((listing / "splits.json").read_bytes())
    return splits


def _builder_splits(path: str, commit: str | None, config: str | None, hints: Hints) -> Splits:
    """`datasets` lists the files, and our readers parse them: it would download every split, and guess at types."""
    import datasets

    try:
        try:
            builder = datasets.load_dataset_builder(path, config, revision=commit)
        except ValueError:
            configs = datasets.get_dataset_config_names(path, revision=commit)
            if config in configs or (config is None and len(configs) < 2):
                raise
            problem = f"has no config {config}. It has" if config else "has the configs"
            offer = hints.add("dataset_config", configs[0], f"For {configs[0]}")
            raise InputError(f"{path} {problem} {short_list(configs, 20)}. {offer}") from None
        return {str(name): list(files) for name, files in builder.config.data_files.items()}
    except InputError:
        raise
    except Exception as error:
        if commit:
            raise _unreachable(path, error) from error
        raise InputError(f"cannot read {path} as a data set: {first_line(error)}") from error


def _unreachable(name: str, error: Exception) -> UnreachableError:
    return UnreachableError(
        f"{name} is no file or folder here, and Hugging Face did not give it as a data set ({first_line(error)}). "
        "Check the name and the network; a gated or private data set needs HF_TOKEN."
    )
