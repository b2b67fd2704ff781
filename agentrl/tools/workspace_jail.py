"""The walls of a workspace: what it shows of this machine, and which system calls pass.

They are wider than those of `sandbox_jail`, on which they build: real programs need sockets, sessions and /proc.
"""

import errno
import functools
import os
import site
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from agentrl.errors import TaskError
from agentrl.tools import sandbox_jail as jail
from agentrl.tools.keeper import disk

# Still absent: mounts and namespaces; tracing; memfd and System V objects, whose memory no limit counts; and
# sched_setaffinity, with which a process would leave its cores.
_MORE_CALLS = """
    accept accept4 bind capget capset chown connect epoll_create epoll_pwait2 eventfd execveat fallocate fchmodat2
    fchown fchownat futimesat getcpu getdents getsid inotify_add_watch inotify_init inotify_init1 inotify_rm_watch
    lchown listen membarrier mincore mknod mknodat openat2 pidfd_open pidfd_send_signal prctl preadv preadv2 pwritev
    pwritev2 readahead recvmmsg recvmsg rt_sigqueueinfo rt_tgsigqueueinfo sched_get_priority_max sched_get_priority_min
    sched_getparam sched_getscheduler sendmmsg setgid setpgid setpriority setregid setresgid setresuid setreuid setsid
    setsockopt setuid signalfd signalfd4 splice sync_file_range tee timer_create timer_delete timer_getoverrun
    timer_gettime timer_settime timerfd_create timerfd_gettime timerfd_settime tkill
"""
_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, 16)  # the last is netlink, for listing interfaces
_CLONE_NEWUSER = 0x10000000
# What root needs for its own files and ports. They count only within the workspace's user namespace.
_CAPABILITIES = ("CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_NET_BIND_SERVICE")

_MORE_VISIBLE = (
    "/sbin",
    "/usr/sbin",
    "/usr/include",
    "/usr/libexec",
    "/usr/share",
    "/etc/protocols",
    "/etc/services",
    "/etc/ssl/certs",
)
_PYTHON = "/usr/local/python"
_SYSTEM_FILES = {
    "/etc/passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "/etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "/etc/hosts": "127.0.0.1 localhost workspace\n::1 localhost\n",
    "/etc/gitconfig": "[user]\nname = root\nemail = root@workspace\n",
    "/usr/local/bin/pytest": '#!/bin/sh\nexec /usr/local/bin/python -P -m pytest "$@"\n',
}
_VARIABLES = {
    "HOME": "/root",
    "USER": "root",
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "TERM": "dumb",
    "PAGER": "cat",
    # A folder of the machine may seem to have another owner, which git would refuse.
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": "safe.directory",
    "GIT_CONFIG_VALUE_0": "*",
}


class SystemLayout(NamedTuple):
    """The /usr and /etc of a workspace that has no image. Each is by its path in the workspace."""

    files: dict[str, bytes]
    links: dict[str, str]
    shown: dict[str, str]
    """Files and folders of this machine."""


def command(variables: Mapping[str, str], *, has_image: bool) -> list[str]:
    """Bubblewrap's command line, to be run by a keeper, which has the user namespace and the mounts already."""
    # This interpreter has moved, so it no longer finds its own shared library.
    own = {} if has_image else {"LD_LIBRARY_PATH": "/usr/local/lib"}
    return [
        *(jail.bubblewrap(), "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
        *("--hostname", "workspace", "--die-with-parent", "--cap-drop", "ALL"),
        *(word for name in _CAPABILITIES for word in ("--cap-add", name)),
        *("--bind", disk.ROOT, "/", "--proc", "/proc", "--remount-ro", "/proc", "--chdir", "/"),
        *("--dev", "/dev", "--bind", disk.SHARED_MEMORY, "/dev/shm"),
        *variable_arguments({**_VARIABLES, **own, **variables}),
    ]


def variable_arguments(variables: Mapping[str, str]) -> list[str]:
    """Bubblewrap's arguments for some environment variables."""
    for name, value in variables.items():
        if not name or "=" in name or "\0" in f"{name}{value}":  # a null would start another argument
            raise TaskError(f"{name!r:.80} cannot be set as an environment variable")
    return [word for name, value in variables.items() for word in ("--setenv", name, str(value))]


def system_call_filter() -> bytes:
    """A BPF program under which a call that is not listed seems not to exist, so that programs try an older one."""
    listed = f"{jail.SYSTEM_CALLS} {jail.FILE_ATTRIBUTE_CALLS} {_MORE_CALLS}".split()
    owners = ("chown", "fchown", "fchownat", "lchown")
    return jail.build_filter(
        jail.ERRNO | errno.ENOSYS,
        (jail.ALLOW, " ".join(name for name in listed if name not in ("clone", *owners))),
        (jail.ALLOW, "clone", 0, 0, _CLONE_NEWUSER),
        *((jail.ALLOW, "socket", 0, family) for family in _SOCKET_FAMILIES),
        (jail.ERRNO, " ".join(owners)),  # there is one user; tar and cp get a success, and nothing changes
        (jail.ERRNO | errno.ENOTSUP, f"{jail.EXTENDED_ATTRIBUTE_CALLS} setxattr lsetxattr fsetxattr"),
    )


@functools.cache
def system_layout(*, network: bool) -> SystemLayout:
    """The machine's programs, and this Python with its packages, as a virtual environment in /usr/local."""
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    home = Path(sys.base_prefix).resolve()
    shown = {path: path for path in (*jail.VISIBLE, *_MORE_VISIBLE, *(["/etc/resolv.conf"] if network else []))}
    shown[f"{_PYTHON}/bin/{version}"] = jail.base_python()
    shown |= {f"{_PYTHON}/{name}": str(home / name) for name in ("lib", sys.platlibdir)}
    # Listed as plain folders, so that their own .pth files do not add paths that a command could create.
    packages = {f"/usr/local/packages/{at}": path for at, path in enumerate(site.getsitepackages())}
    files = _SYSTEM_FILES | {
        "/usr/local/pyvenv.cfg": f"home = {_PYTHON}/bin\ninclude-system-site-packages = false\n",
        f"/usr/local/lib/{version}/site-packages/packages.pth": "\n".join(packages),
    }
    links = {f"/usr/local/bin/{name}": f"{_PYTHON}/bin/{version}" for name in ("python", "python3")}
    links |= {f"/usr/local/lib/{each.name}": f"{_PYTHON}/lib/{each.name}" for each in home.glob("lib/libpython3*.so*")}
    return SystemLayout(
        files={path: text.encode() for path, text in files.items()},
        links=links,
        shown={target: os.path.realpath(path) for target, path in (shown | packages).items() if Path(path).exists()},
    )
