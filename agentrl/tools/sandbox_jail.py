"""The walls of the sandbox: what bubblewrap shows of this machine, and which system calls pass."""

import contextlib
import ctypes
import errno
import functools
import itertools
import os
import shutil
import signal
import site
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from agentrl.errors import ConfigError

INSTALL = "the sandbox needs Linux with bubblewrap and libseccomp (apt install bubblewrap libseccomp2)"
WRITABLE = ("/tmp", "/dev/shm")
_SHM_BYTES = 4 * 2**20

# Absent on purpose: socket; memfd and System V segments, whose memory no limit counts; and setsid and setpgid, with
# which a process would leave the group that is stopped between calls.
SYSTEM_CALLS = """
    access alarm arch_prctl brk chdir clock_getres clock_gettime clock_nanosleep clone close close_range
    copy_file_range creat dup dup2 dup3 epoll_create1 epoll_ctl epoll_pwait epoll_wait eventfd2 execve exit exit_group
    faccessat faccessat2 fadvise64 fchdir fcntl fdatasync flock fork fstat fstatfs fsync ftruncate futex getcwd
    getdents64 getegid geteuid getgid getgroups getitimer getpeername getpgid getpgrp getpid getppid getpriority
    getrandom getresgid getresuid getrlimit getrusage getsockname getsockopt gettid gettimeofday getuid ioctl kill link
    linkat lseek lstat madvise mkdir mkdirat mmap mprotect mremap msync munmap nanosleep newfstatat open openat pause
    pipe pipe2 poll ppoll pread64 prlimit64 pselect6 pwrite64 read readlink readlinkat readv recvfrom rename renameat
    renameat2 restart_syscall rmdir rseq rt_sigaction rt_sigpending rt_sigprocmask rt_sigreturn rt_sigsuspend
    rt_sigtimedwait sched_getaffinity sched_yield seccomp select sendfile sendmsg sendto set_robust_list
    set_tid_address setitimer setrlimit shutdown sigaltstack socketpair stat statfs statx symlink symlinkat sysinfo
    tgkill time times truncate umask uname unlink unlinkat vfork wait4 waitid write writev
"""
FILE_ATTRIBUTE_CALLS = "chmod fchmod fchmodat utime utimes utimensat"
EXTENDED_ATTRIBUTE_CALLS = "getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr"
# SCMP_ACT_* in seccomp.h
ALLOW = 0x7FFF0000
ERRNO = 0x00050000
_NOTIFY = 0x7FC00000
_MASKED_EQUAL = 7  # SCMP_CMP_MASKED_EQ
_F_SETSIG = 10
VISIBLE = (
    "/bin",
    "/lib",
    "/lib64",
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/etc/ld.so.cache",
    "/etc/alternatives",
    "/usr/share/zoneinfo",
)
# Bash stands in for dash, whose fork fails if another child ends while the limit enforcer is being asked.
_DASH = ("/bin/dash", "/usr/bin/dash")
_DEVICES = ("null", "urandom")
# Libraries would otherwise size their pools by the machine's cores, and reserve more address space than the limit.
_FRUGAL = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}

_core_numbers = itertools.count(os.getpid())


def bubblewrap() -> str:
    path = shutil.which("bwrap")
    if path is None:
        raise ConfigError(f"bwrap was not found: {INSTALL}")
    return path


def base_python() -> str:
    """The file of this interpreter, outside any virtual environment."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def next_cores(count: int) -> list[int]:
    """The cores for a new sandbox. Sandboxes take them in turn."""
    cores = sorted(os.sched_getaffinity(0))
    return [cores[next(_core_numbers) % len(cores)] for _ in range(min(count, len(cores)))]


def command(*, disk: int, devices: Path, filter_fd: int, info_fd: int, arguments: Iterable[object]) -> list[str]:
    """Runs `sandbox_main` on this interpreter. It sees libraries, read-only, and an empty /tmp of `disk` bytes."""
    python = base_python()
    home = Path(sys.base_prefix).resolve()
    packages = [os.path.realpath(path) for path in site.getsitepackages()]
    visible = dict.fromkeys([*VISIBLE, str(home / "lib"), str(home / sys.platlibdir), python, *packages])
    variables = {"HOME": "/tmp", "LD_LIBRARY_PATH": str(home / "lib"), "PYTHONHOME": str(home), "PYTHONHASHSEED": "0"}
    variables |= {"PATH": "/sandbox:/usr/bin:/bin", "USER": "sandbox", **_FRUGAL}
    return [
        *(bubblewrap(), "--unshare-all", "--unshare-user", "--uid", "1000", "--gid", "1000", "--cap-drop", "ALL"),
        *("--hostname", "sandbox", "--die-with-parent", "--as-pid-1"),
        *("--seccomp", str(filter_fd), "--info-fd", str(info_fd)),
        *("--size", str(disk), "--tmpfs", "/tmp", "--size", str(_SHM_BYTES), "--tmpfs", "/dev/shm"),
        *(word for path in visible for word in ("--ro-bind-try", path, path)),
        *(word for path in _DASH if Path(path).is_file() for word in ("--ro-bind-try", "/bin/bash", path)),
        *(word for name in _DEVICES for word in ("--dev-bind", str(devices / name), f"/dev/{name}")),
        *(word for name in ("python", "python3") for word in ("--symlink", python, f"/sandbox/{name}")),
        *(word for pair in variables.items() for word in ("--setenv", *pair)),
        *("--remount-ro", "/", "--chdir", "/tmp"),
        *(python, "-S", "-B", "-X", "utf8", "-c", _program(), *map(str, arguments), *packages),
    ]


@functools.cache
def _program() -> str:
    return Path(__file__).with_name("sandbox_main.py").read_text(encoding="utf-8")


@contextlib.contextmanager
def device_folder() -> Iterator[Path]:
    """Where a sandbox that starts now takes its devices from: private copies, if this user can make them.

    Root owns the machine's own /dev/null, so code that may call chmod must not be given that one.
    """
    with tempfile.TemporaryDirectory(prefix="agentrl-") as made:
        folder = Path(made)
        try:
            for name in _DEVICES:
                os.mknod(folder / name, stat.S_IFCHR | 0o600, Path("/dev", name).stat().st_rdev)
            (folder / "null").read_bytes()  # a file system may forbid devices
        except OSError:
            folder = Path("/dev")
        yield folder


def system_call_filter(devices: Path) -> bytes:
    """A BPF program under which every call that is not listed fails with EPERM."""
    owns_real_devices = devices == Path("/dev") and Path("/dev/null").stat().st_uid == os.geteuid()
    return build_filter(
        ERRNO | errno.EPERM,
        (ALLOW, SYSTEM_CALLS),
        (ERRNO if owns_real_devices else ALLOW, FILE_ATTRIBUTE_CALLS),  # error 0: it succeeds, and does nothing
        (ERRNO | errno.ENOSYS, "clone3 pidfd_open"),  # callers then use older calls, whose flags a filter can read
        (ERRNO | errno.ENOTSUP, EXTENDED_ATTRIBUTE_CALLS),  # shutil and ls take this to mean that there are none
    )


def task_filter() -> bytes:
    """A BPF program that the sandbox loads itself. It holds each new thread or process until we allow it."""
    refuse = ERRNO | errno.EPERM
    return build_filter(
        ALLOW,
        (_NOTIFY, "clone fork vfork"),
        (refuse, "seccomp"),
        # The ways to send SIGCONT, with which processes could keep each other running between calls.
        (refuse, "kill", 1, signal.SIGCONT),
        (refuse, "tgkill", 2, signal.SIGCONT),
        (refuse, "fcntl", 1, _F_SETSIG),
    )


@functools.cache
def system_call_number(name: str) -> int:
    """Negative if this architecture has no such call."""
    return _libseccomp().seccomp_syscall_resolve_name(name.encode())


class _Comparison(ctypes.Structure):
    _fields_ = (("index", ctypes.c_uint), ("op", ctypes.c_int), ("mask", ctypes.c_uint64), ("value", ctypes.c_uint64))


def _condition(position: int, value: int, mask: int = 0xFFFFFFFF) -> _Comparison:
    return _Comparison(position, _MASKED_EQUAL, mask, value)


@functools.cache
def build_filter(default: int, *rules: tuple) -> bytes:
    """Each rule is an action and the names of calls. A condition may follow: an argument's position and value,
    and a mask for the bits that count."""
    seccomp = _libseccomp()
    context = ctypes.c_void_p(seccomp.seccomp_init(default))
    statuses = []
    for action, names, *argument in rules:
        conditions = [_condition(*argument)] if argument else []
        array = (_Comparison * len(conditions))(*conditions)
        for number in map(system_call_number, names.split()):
            if number >= 0:
                statuses.append(seccomp.seccomp_rule_add_array(context, action, number, len(array), array))
    with os.fdopen(os.memfd_create("filter"), "rb") as file:
        statuses.append(seccomp.seccomp_export_bpf(context, file.fileno()))
        seccomp.seccomp_release(context)
        if any(statuses):
            raise ConfigError(f"libseccomp could not build the sandbox's filter: {os.strerror(-min(statuses))}")
        file.seek(0)
        return file.read()


@functools.cache
def _libseccomp() -> ctypes.CDLL:
    try:
        seccomp = ctypes.CDLL("libseccomp.so.2")
    except OSError as error:
        raise ConfigError(f"libseccomp was not found: {INSTALL}") from error
    seccomp.seccomp_init.restype = ctypes.c_void_p
    seccomp.seccomp_api_set(5)  # build rules that notify, whatever this kernel supports
    return seccomp
