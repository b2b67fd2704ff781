"""A workspace's files. They are in memory, in the keeper's own mount namespace, and so vanish when it ends."""

# ruff: noqa: PTH102, PTH103, PTH110, PTH112, PTH116, PTH120, PTH208, PTH211
import errno
import os
import stat
import time

from . import kernel

BASE = "/sys"
"""The keeper mounts over this, as every machine has it and no task is kept there."""
STORAGE = f"{BASE}/disk"
"""The tmpfs that holds all that the workspace writes."""
ROOT = f"{STORAGE}/root"
SHARED_MEMORY = f"{STORAGE}/shm"
TESTS = "/tests"
REPORTS = "/logs/verifier"

# Each new sandbox mounts something on these paths. As mount points, they cannot be swapped for links meanwhile.
_PINNED = ("/proc", "/dev", TESTS, "/logs", REPORTS)
_FOLDERS = ("/root", "/home", "/opt", "/run", "/tmp", "/var/tmp", "/var/log", "/logs/agent", "/logs/artifacts")
_SYSTEM = ("/usr", "/etc")
_FILES_PER_MB = 100  # an empty file costs kernel memory, which the size of a tmpfs does not limit
_MIN_FILES = 10_000
_MAX_REPORT_BYTES = 2**16
_FORGERY_SECONDS = 0.25


class InRoot:
    """Within this block, paths and links mean what they do in the workspace. Nothing may be imported in it."""

    def __enter__(self) -> None:
        self._outside = os.open("/", os.O_PATH)
        os.chroot(ROOT)
        os.chdir("/")

    def __exit__(self, *_: object) -> None:
        os.fchdir(self._outside)
        os.chroot(".")
        os.close(self._outside)


class Disk:
    def __init__(self, size: int, has_all_users: bool) -> None:
        self._size = size
        self._has_all_users = has_all_users
        self._count = 0
        self.layers = {ROOT: "/"}
        """The folders that hold what has been written, each with its path in the workspace."""
        kernel.make_read_only("/dev")  # devices still work, but their modes cannot be changed
        kernel.mount("tmpfs", BASE, "mode=755")
        os.mkdir(STORAGE)
        kernel.mount("tmpfs", STORAGE, "mode=755")
        os.mkdir(ROOT)
        os.mkdir(SHARED_MEMORY)

    def seed(self, folder: str, target: str) -> None:
        """Show a folder of the machine at `target`. Changes to it stay in the workspace."""
        layers = self._new_folder(STORAGE)
        self._overlay_or_copy(folder, _place(target), layers)
        self.layers[f"{layers}/upper"] = target

    def show(self, source: str, target: str) -> None:
        """Show a file or folder of the machine at `target`, read-only."""
        place = _place(target, is_folder=os.path.isdir(source))
        kernel.bind(source, place)
        kernel.make_read_only(place)

    def add_system(self, files: dict[str, bytes], links: dict[str, str], shown: dict[str, str], workdir: str) -> None:
        """Put together /usr and /etc, read-only, so that no command can change what later commands run."""
        writable = os.open(_place(workdir), os.O_PATH)
        with InRoot():
            for path, content in files.items():
                write(path, content)
            for path, destination in links.items():
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.symlink(destination, path)
        for target, source in shown.items():
            self.show(source, target)
        for path in _SYSTEM:
            self.show(ROOT + path, path)
            if workdir.startswith(f"{path}/"):  # as /usr/src/app does
                kernel.bind(f"/proc/self/fd/{writable}", _place(workdir))
        os.close(writable)

    def add_folders(self) -> None:
        for path in _FOLDERS:
            _place(path)
        for path in _PINNED:
            if _place(path) != ROOT + path:
                raise OSError(errno.ENOTDIR, "a workspace needs this to be a folder, not a link", path)
            kernel.bind(ROOT + path, ROOT + path)

    def limit(self, mount_point: str = STORAGE) -> None:
        """From now on, allow the workspace's size on top of what is there."""
        usage = os.statvfs(mount_point)
        size = (usage.f_blocks - usage.f_bfree) * usage.f_frsize + self._size
        files = usage.f_files - usage.f_ffree + max(_MIN_FILES, _FILES_PER_MB * self._size // 2**20)
        kernel.mount("tmpfs", mount_point, f"size={size},nr_inodes={files}", again=True)

    def private_tests(self, folder: str) -> tuple[str, str]:
        """A folder's tests and a new folder for their reports, both outside the workspace's root."""
        private = self._new_folder(BASE)
        kernel.mount("tmpfs", private, "mode=755")
        tests = self._new_folder(private)
        self._overlay_or_copy(folder, tests, self._new_folder(private))
        reports = self._new_folder(private)
        self.limit(private)
        return tests, reports

    def _new_folder(self, parent: str) -> str:
        self._count += 1
        os.mkdir(path := f"{parent}/{self._count}")
        return path

    def _overlay_or_copy(self, folder: str, place: str, layers: str) -> None:
        try:
            self._overlay(folder, place, layers)
        except OSError:
            import shutil  # slow to import

            shutil.copytree(folder, place, symlinks=True, dirs_exist_ok=True)

    def _overlay(self, folder: str, place: str, layers: str) -> None:
        owner = os.stat(folder)
        if not self._has_all_users and (owner.st_uid or owner.st_gid):
            raise PermissionError("an overlay could not change another user's files")
        os.setxattr(layers, "user.probe", b"")  # overlays need these, which tmpfs has since Linux 6.6
        os.mkdir(f"{layers}/upper")
        os.mkdir(f"{layers}/work")
        lower = os.open(folder, os.O_PATH | os.O_DIRECTORY)  # a path could have commas and colons
        try:
            options = f"lowerdir=/proc/self/fd/{lower},upperdir={layers}/upper,workdir={layers}/work,userxattr"
            kernel.mount("overlay", place, options)
        finally:
            os.close(lower)


def _place(path: str, *, is_folder: bool = True) -> str:
    """Make sure that a path of the workspace exists, and say where it is for the keeper. Only before any command."""
    with InRoot():
        path = os.path.realpath(path)
        if is_folder:
            os.makedirs(path, exist_ok=True)
        elif not os.path.exists(path):
            write(path, b"")
    return ROOT + path


def write(path: str, content: bytes, flags: int = 0) -> None:
    """Write a file, with its folders. A script is made executable."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    mode = 0o755 if content.startswith(b"#!") else 0o644
    with open(_open_regular(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | flags, mode), "wb") as file:
        file.write(content)


def read(path: str, max_bytes: int, flags: int = 0) -> bytes:
    with open(_open_regular(path, os.O_RDONLY | flags), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > max_bytes:
            raise OSError(errno.EFBIG, f"File is larger than {max_bytes} bytes", path)
        return file.read(size)


def are_being_forged(folder: str, names: list[str]) -> bool:
    """Whether a process that has outlived the tests is writing their reports. This overwrites them to find out."""
    blank = dict.fromkeys(names, b"0\n")
    try:
        for name, content in blank.items():
            write(f"{folder}/{name}", content, os.O_NOFOLLOW)
    except OSError:
        return True
    time.sleep(_FORGERY_SECONDS)
    return read_reports(folder, names) != blank


def read_reports(folder: str, names: list[str]) -> dict[str, bytes]:
    """Those of some files that exist. One that is a link, or too large, counts as empty."""
    reports = {}
    for name in set(names) & set(os.listdir(folder)):
        try:
            reports[name] = read(f"{folder}/{name}", _MAX_REPORT_BYTES, os.O_NOFOLLOW)
        except OSError:
            reports[name] = b""
    return reports


def _open_regular(path: str, flags: int, mode: int = 0) -> int:
    """A command may have left a pipe in a file's place, and waiting on that would hang the keeper."""
    descriptor = os.open(path, flags | os.O_NONBLOCK, mode)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Not a regular file", path)
    return descriptor
