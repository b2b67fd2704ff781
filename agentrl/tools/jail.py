"""The walls of the sandbox: what bubblewrap shows of this machine, and which system calls pass."""

import ctypes
import errno
import functools
import os
import shutil
import site
import sys
from pathlib import Path

from agentrl.errors import ConfigError

INSTALL = "the Python tool needs Linux with bubblewrap and libseccomp (apt install bubblewrap libseccomp2)"

# Resource limits count per process, do not stop root from forking, and miss memory that the kernel holds (memfd, System
# V segments). With no call that makes a process, a thread or such memory, they bound everything. Also absent: socket,
# and chmod, chown and utime, with which root could alter the machine's own /dev/null.
_SYSTEM_CALLS = """
    access alarm arch_prctl brk chdir clock_getres clock_gettime clock_nanosleep close close_range dup dup2 dup3
    epoll_create1 epoll_ctl epoll_pwait epoll_wait execve exit exit_group faccessat faccessat2 fchdir fcntl fdatasync
    fstat fstatfs fsync ftruncate futex getcwd getdents64 getegid geteuid getgid getitimer getpid getppid getrandom
    getrlimit getrusage getsockname gettid gettimeofday getuid ioctl kill lseek lstat madvise mkdir mkdirat mmap
    mprotect mremap munmap nanosleep newfstatat open openat pause pipe pipe2 poll ppoll pread64 prlimit64 pselect6
    pwrite64 read readlink readlinkat readv recvfrom rename renameat renameat2 restart_syscall rmdir rseq rt_sigaction
    rt_sigprocmask rt_sigreturn sched_getaffinity sched_yield select set_robust_list set_tid_address setitimer setrlimit
    sigaltstack socketpair stat statfs statx sysinfo tgkill time times umask uname unlink unlinkat wait4 write writev
"""
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000  # SCMP_ACT_* in seccomp.h
_LIBRARIES = (
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/etc/ld.so.cache",
    "/etc/alternatives",
    "/usr/share/zoneinfo",
)


def command(*, memory: int, disk: int, keep: int, filter_fd: int, info_fd: int) -> list[str]:
    """Runs `sandbox_main` on this interpreter. It sees libraries, read-only, and an empty /tmp of `disk` bytes."""
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise ConfigError(f"bwrap was not found: {INSTALL}")
    python, home = os.path.realpath(getattr(sys, "_base_executable", sys.executable)), Path(sys.base_prefix).resolve()
    packages = [os.path.realpath(path) for path in site.getsitepackages()]
    visible = dict.fromkeys([*_LIBRARIES, str(home / "lib"), str(home / sys.platlibdir), python, *packages])
    variables = {"HOME": "/tmp", "LD_LIBRARY_PATH": str(home / "lib"), "PYTHONHOME": str(home), "PYTHONHASHSEED": "0"}
    variables |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    return [
        *(bwrap, "--unshare-all", "--unshare-user", "--uid", "1000", "--gid", "1000", "--cap-drop", "ALL"),
        *("--hostname", "sandbox", "--die-with-parent", "--as-pid-1"),
        *("--seccomp", str(filter_fd), "--info-fd", str(info_fd), "--size", str(disk), "--tmpfs", "/tmp"),
        *(word for path in visible for word in ("--ro-bind-try", path, path)),
        *(word for path in ("/dev/null", "/dev/urandom") for word in ("--dev-bind", path, path)),
        *(word for pair in variables.items() for word in ("--setenv", *pair)),
        *("--remount-ro", "/", "--chdir", "/tmp"),
        *(python, "-S", "-B", "-X", "utf8", "-c", _program(), str(memory), str(keep), *packages),
    ]


@functools.cache
def _program() -> str:
    return Path(__file__).with_name("sandbox_main.py").read_text(encoding="utf-8")


@functools.cache
def system_call_filter() -> bytes:
    """A BPF program under which every call that is not listed fails with EPERM."""
    try:
        seccomp = ctypes.CDLL("libseccomp.so.2")
    except OSError as error:
        raise ConfigError(f"libseccomp was not found: {INSTALL}") from error
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_ERRNO | errno.EPERM))
    for name in _SYSTEM_CALLS.split():
        if (number := seccomp.seccomp_syscall_resolve_name(name.encode())) >= 0:  # else not on this architecture
            seccomp.seccomp_rule_add(rules, _ALLOW, number, 0)
    with os.fdopen(os.memfd_create("filter"), "rb") as file:
        status = seccomp.seccomp_export_bpf(rules, file.fileno())
        seccomp.seccomp_release(rules)
        if status:
            raise ConfigError(f"libseccomp could not build the sandbox's filter: {os.strerror(-status)}")
        file.seek(0)
        return file.read()
