"""The system calls for namespaces and mounts, which Python does not wrap."""

# ruff: noqa: PTH123
import _socket
import ctypes
import fcntl
import os

_libc = ctypes.CDLL(None, use_errno=True)

# From linux/sched.h, linux/mount.h, linux/prctl.h and linux/sockios.h.
_NEW_MOUNTS = 0x20000
_NEW_USERS = 0x10000000
_NEW_NETWORK = 0x40000000
_NO_SETUID_OR_DEVICES = 0x6
_REMOUNT = 0x20
_RECURSIVE_BIND = 0x5000
_RECURSIVE_PRIVATE = 0x44000
_MOUNT_SETATTR = 442
_AT_WORKING_FOLDER = -100
_AT_RECURSIVE = 0x8000
_SET_CHILD_SUBREAPER = 36
_SET_INTERFACE_FLAGS = 0x8914

_NOBODY = 65534


def enter_namespaces(*, own_network: bool) -> bool:
    """Become root of new namespaces. True if every user of the machine has an id in them, and not only this one."""
    flags = _NEW_USERS | _NEW_MOUNTS | (_NEW_NETWORK if own_network else 0)
    has_all_users = os.geteuid() == 0 and _has_id("uid_map") and _has_id("gid_map")
    if has_all_users:
        _enter_as_nobody(flags)
    else:
        maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
        _check(_libc.unshare(flags), "making a user namespace")
        _write_maps(os.getpid(), maps)
    _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE_PRIVATE), None), "making mounts private")
    if own_network:
        interface = _socket.socket()
        fcntl.ioctl(interface, _SET_INTERFACE_FLAGS, (b"lo".ljust(16, b"\0") + bytes(ctypes.c_short(1))).ljust(40))
        interface.close()
    return has_all_users


def _enter_as_nobody(flags: int) -> None:
    """Let root and nobody swap ids, and be the new root. The kernel does not limit the real root's processes."""
    swapped = f"0 {_NOBODY} 1\n1 1 {_NOBODY - 1}\n{_NOBODY} 0 1"
    keeper = os.getpid()
    wait, go = os.pipe()
    helper = os.fork()
    if helper == 0:  # only a process that stays outside may write such a map
        try:
            os.close(go)
            if os.read(wait, 1):
                _write_maps(keeper, {"uid_map": swapped, "gid_map": swapped})
        finally:
            os._exit(0)
    try:
        _check(_libc.unshare(flags), "making a user namespace")
        os.write(go, b".")
    finally:
        os.close(go)
        os.close(wait)
        os.waitpid(helper, 0)
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)


def _has_id(name: str) -> bool:
    """Whether the ids up to nobody's exist here. A container may have fewer."""
    with open(f"/proc/self/{name}", "rb") as file:
        return sum(int(line.split()[2]) for line in file) > _NOBODY


def _write_maps(pid: int, maps: dict[str, str]) -> None:
    for name, text in maps.items():
        with open(f"/proc/{pid}/{name}", "wb") as file:
            file.write(text.encode())


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent dies, so as to wait for them."""
    _check(_libc.prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0), "prctl")


def mount(kind: str, target: str, options: str, *, again: bool = False) -> None:
    flags = ctypes.c_ulong(_NO_SETUID_OR_DEVICES | (_REMOUNT if again else 0))
    _check(_libc.mount(kind.encode(), os.fsencode(target), kind.encode(), flags, options.encode()), f"mounting {kind}")


def bind(source: str, target: str) -> None:
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(_RECURSIVE_BIND), None), source)


def make_read_only(target: str) -> None:
    """For a mount and all below it."""
    attributes = (ctypes.c_uint64 * 4)(1, 0, 0, 0)
    size = ctypes.c_size_t(ctypes.sizeof(attributes))
    status = _libc.syscall(_MOUNT_SETATTR, _AT_WORKING_FOLDER, os.fsencode(target), _AT_RECURSIVE, attributes, size)
    _check(status, "mount_setattr, which is new in Linux 5.12")


def _check(status: int, action: str) -> None:
    if status < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{os.strerror(number)}: {action}")
