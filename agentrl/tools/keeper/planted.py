"""Files with which a policy could pass hidden tests without doing its task, and without running any code in them.

One kind is a link such as `answer.txt -> /tests/expected.txt`, which leads somewhere only while the tests run. The
other is pytest's configuration in `/`, which `pytest /tests` would obey.
"""

# ruff: noqa: PTH108, PTH116
import os

from . import disk

_HIDDEN = (f"{disk.TESTS}/", f"{disk.REPORTS}/", "/proc/")  # /proc/self/root leads to the other two
_PYTEST_NAMES = "conftest.py pytest.ini .pytest.ini pytest.toml .pytest.toml pyproject.toml setup.cfg tox.ini"
_PYTEST_FILES = {f"/{name}" for name in _PYTEST_NAMES.split()}


def remove(layers: dict[str, str], workdir: bytes) -> list[str]:
    """Remove such files, and return their paths. `layers` are the folders that hold what has been written."""
    settings = set() if workdir == b"/" else _PYTEST_FILES  # there, they may be the task's own
    written = (entry for folder, target in layers.items() for entry in _files_in(folder, target))
    suspects = [path for path, is_link in written if is_link or path in settings]
    with disk.InRoot():
        planted = [path for path in suspects if path in settings or _leads_to_tests(path)]
        for path in planted:
            try:
                os.unlink(path)
            except FileNotFoundError:  # a background job was quicker
                continue
    return planted


def _files_in(layer: str, target: str) -> list[tuple[str, bool]]:
    """Each file's path in the workspace, and whether it is a link. Other mounts, such as a repository, are skipped."""
    device = os.stat(disk.STORAGE).st_dev
    files = []
    folders = [(layer, target.rstrip("/"))]
    for folder, path in folders:
        try:
            if os.stat(folder).st_dev != device:
                continue
            for entry in list(os.scandir(folder)):
                if entry.is_dir(follow_symlinks=False):
                    folders.append((entry.path, f"{path}/{entry.name}"))
                else:
                    files.append((f"{path}/{entry.name}", entry.is_symlink()))
        except OSError:  # it has just gone, or its path is too long to use
            continue
    return files


def _leads_to_tests(link: str) -> bool:
    try:
        return f"{os.path.realpath(link)}/".startswith(_HIDDEN)
    except (OSError, RecursionError):  # the kernel would not follow so long a chain either
        return False
