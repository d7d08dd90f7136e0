"""The results folders that releases wrote, with the projects that they belong to. They must never be made anew."""

import shutil
import sys

from tests.projects import FIXTURES

FOLDERS = {
    "gated": "format-1.zip",
    "searched": "format-1.zip",
    "real": "release-0.1.0.zip",
    "experts": "release-923743a.zip",
    "renamed": "release-923743a.zip",
    "stages": "release-923743a.zip",
    "search": "release-923743a.zip",
    "streamed": "release-923743a.zip",
    "plug_ins": "release-923743a.zip",
    "subclass": "release-923743a.zip",
}
"""The archive of each folder. A folder has the name of its experiment."""
_MODULES = ("released", "hill", "my_trainer", "lab_calls", "lab_helpers", "lab_models", "lab_trainer")


def unpack(name, project):
    """Put a release's project in the place of the test's, and return the overrides that run its folder again."""
    shutil.unpack_archive(FIXTURES / FOLDERS[name], project.folder)
    for module in _MODULES:  # another test's copy
        sys.modules.pop(module, None)
    return [f"experiment={name}", f"out={name}"]


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
