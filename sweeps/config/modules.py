"""The user's own Python modules."""

import sys
from pathlib import Path

_PLUG_INS = ("trainers", "evaluators")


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
