"""The user's own Python modules."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from sweeps.user_code import forget_edited_modules

_PLUG_INS = ("trainers", "evaluators")
_MOST_FILES = 10_000


def find_own_modules(warn: Callable[[str], None]) -> None:
    """Make the modules in the working folder importable, as they are now."""
    forget_edited_modules()
    for warning in make_importable(Path.cwd()):
        warn(warning)


def make_importable(folder: Path) -> list[str]:
    """Put `folder` first on the import path, as Ray does on workers. Returns a warning for each name clash."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    if folder.resolve() == Path(__file__).resolve().parents[2]:
        return []
    warnings = []
    for name in _PLUG_INS:
        if (folder / f"{name}.py").exists() or (folder / name / "__init__.py").exists():
            warnings.append(f"your own `{name}` in this folder hides the built-in {name}. Rename it to use both.")
        elif any((folder / name).glob("*.py")):
            warnings.append(f"the built-in {name} hide your own `{name}` folder. Rename it to use its modules.")
    return warnings


def copy_own_modules(folder: Path, destination: Path) -> bool:
    """Copy the Python files that lie in `folder`, and the packages there that have been imported. False if none."""
    imported = {name.partition(".")[0] for name in list(sys.modules)} - {"sweeps", *_PLUG_INS}
    files = list(folder.glob("*.py"))
    for package in (folder / name for name in sorted(imported) if name and (folder / name).is_dir()):
        files += [Path(root, name) for root, _, names in os.walk(package) for name in names if name.endswith(".py")]
    for file in files[:_MOST_FILES]:
        target = destination / file.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    return bool(files)
