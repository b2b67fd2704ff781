"""Every attempt is on something that the test made, and is small enough to be harmless if it got through."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from agentrl.errors import ConfigError, OutageError
from agentrl.tools import PythonSandbox, sandbox_jail
from agentrl.tools.sandbox_limits import MAX_FILES, MAX_PROCESSES, MAX_THREADS

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


@pytest.fixture
def sandbox(episode):
    async def start(**limits):
        run = episode(*await PythonSandbox(**limits).list_tools())

        def python(code):
            return run.call("python", code=code)

        python.episode = run
        return python

    return start


def jailed(parent=None):
    return [each for each in psutil.Process(parent).children(recursive=True) if "PYTHONHASHSEED" in str(about(each))]


def about(process):
    try:
        return process.cmdline() + process.parent().cmdline() if process.status() != "zombie" else []
    except psutil.Error:
        return []


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


async def test_state_lasts_for_one_episode_and_survives_an_error(sandbox):
    python, other = await sandbox(), await sandbox()
    assert (
        await python("import numpy\nx = int(numpy.arange(4).sum())\nprint('é', file=open('f', 'w'))") == "[no output]"
    )
    assert "ZeroDivisionError" in await python("1 / 0")
    assert await python("print(open('f').read().strip())\nx + 1") == "é\n7"
    assert "NameError" in await other("x")
    assert "FileNotFoundError" in await other("open('f')")


async def test_code_sees_no_files_variables_or_processes_of_the_user(sandbox, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("answer")
    monkeypatch.setenv("SANDBOX_TEST_SECRET", "answer")
    monkeypatch.chdir(tmp_path)
    python = await sandbox()
    for path in (secret, "secret", __file__):
        assert "FileNotFoundError" in await python(f"open({str(path)!r})")
    await python(f"open({str(secret)!r}, 'w').write('changed')")
    assert secret.read_text() == "answer"
    assert await python("import os; 'SANDBOX_TEST_SECRET' in os.environ") == "False"
    assert "ProcessLookupError" in await python(f"os.kill({os.getpid()}, 0)")


async def test_only_tmp_is_writable(sandbox):
    python = await sandbox()
    code = (
        "import os, numpy; [p for p in ('/', '/dev', '/lib', '/tmp', os.__file__, numpy.__file__) if os.access(p, 2)]"
    )
    assert await python(code) == "['/tmp']"
    # Device nodes are compared, and not changed: the machine's own must be out of reach of chmod.
    ours = Path(os.devnull).stat()
    is_ours = await python(f"s = os.stat(os.devnull); (s.st_dev, s.st_ino) == {ours.st_dev, ours.st_ino}") == "True"
    may_chmod = await python("open('own', 'w').close(); os.chmod('own', 0); os.stat('own').st_mode & 0o777") == "0"
    assert not (is_ours and may_chmod and ours.st_uid == os.geteuid())


async def test_without_private_devices_copying_a_file_still_works(sandbox, monkeypatch):
    monkeypatch.setattr(sandbox_jail, "device_folder", lambda: contextlib.nullcontext(Path("/dev")))
    python = await sandbox()
    assert await python("import os, shutil; open('a', 'w').close(); shutil.copy2('a', 'b')") == "'b'"
    changed = await python("os.chmod('b', 0); os.stat('b').st_mode & 0o777") == "0"
    assert changed == (Path(os.devnull).stat().st_uid != os.geteuid())


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
async def test_code_cannot_connect(sandbox, family):
    with socket.socket(getattr(socket, family)) as listener:
        listener.bind(("127.0.0.1", 0) if family == "AF_INET" else f"\0agentrl-test-{os.getpid()}")
        listener.listen()
        python = await sandbox()
        assert "Error" in await python(
            f"import socket; socket.socket(socket.{family}).connect({listener.getsockname()!r})"
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_overdue_code_is_killed_and_the_next_call_is_told(sandbox):
    python = await sandbox(timeout=1)
    spin = (
        "import signal, time\nsignal.signal(15, signal.SIG_IGN)\nend = time.time() + 40\nwhile time.time() < end: pass"
    )
    assert "timed out" in await python(spin)
    await until(lambda: not jailed())
    assert await python("1") == "[Python was restarted: earlier variables and files are gone]\n1"


async def test_code_that_forges_its_reply_does_not_run_on(sandbox):
    python = await sandbox()
    forge = """
import sys, time
replies = sys._getframe(2).f_locals["replies"]
replies.write(bytes([1, 0, 0, 0, 2]) + b"ok"); replies.flush()
time.sleep(40)
"""
    assert await python(forge) == "ok"
    processes = jailed()
    assert len(processes) == 2
    await until(lambda: all(each.status() == "stopped" for each in processes))
    await python.episode.context.aclose()
    await until(lambda: not any(map(about, processes)))


async def test_the_sandbox_dies_with_its_trainer():
    code = """
import asyncio
from agentrl.tools.sandbox import Interpreter
async def main():
    interpreter = await Interpreter.start(2**28, 2**20, 100)
    print(flush=True)
    await interpreter.run("import time; time.sleep(40)")
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        processes = jailed(trainer.pid)
        trainer.kill()
    assert len(processes) == 2
    await until(lambda: not any(map(about, processes)))


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("bytearray(300 * 2**20)", "MemoryError"),
        ("import mmap; mmap.mmap(-1, 300 * 2**20)", "Cannot allocate memory"),
        ("import resource; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))", "ValueError"),
        ("import os; os.memfd_create('m')", "PermissionError"),
        (f"import os, time\nfor _ in range({MAX_PROCESSES}): os.fork() or time.sleep(9)", "BlockingIOError"),
        (
            "import threading, time; threading.stack_size(2**16)\n"
            f"for _ in range({MAX_THREADS}): threading.Thread(target=time.sleep, args=[9]).start()",
            "can't start new thread",
        ),
        ("import os, time; os.fork(); os.fork(); kept = b'x' * 50 * 2**20; time.sleep(5)", "over a limit"),
        ("import os; os.fork() or os._exit(0); f'{len(os.sched_getaffinity(0))} core'", "'1 core'"),
        ("import os; os.setsid()", "PermissionError"),
        ("import os, signal; os.kill(0, signal.SIGCONT)", "PermissionError"),
        ("open('/dev/shm/big', 'wb').write(bytes(8 * 2**20))", "No space left"),
        ("import os; [os.pipe() for _ in range(100)]", "Too many open files"),
        ("for n in range(8): open(str(n), 'wb').write(bytes(2**20))", "No space left"),
        (f"for n in range({5 * MAX_FILES}): open(str(n), 'w').close()\nimport time; time.sleep(5)", "over a limit"),
        ("import ctypes; ctypes.string_at(0)", "crashed"),
    ],
)
async def test_limits_hold_and_the_episode_goes_on(sandbox, code, outcome):
    python = await sandbox(memory_mb=128, disk_mb=4)
    assert outcome in await python(code)
    assert (await python("6 * 7")).endswith("42")


async def test_output_far_larger_than_memory_is_cut(sandbox):
    python = await sandbox(memory_mb=64, max_output=200)
    reply = await python("print('first')\nfor _ in range(200): print('x' * 2**20)\nprint('last')")
    assert (reply[:5], reply[-4:]) == ("first", "last")
    assert len(reply) <= 200


async def test_without_a_working_sandbox_it_refuses_and_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="apt install bubblewrap"):
        await PythonSandbox().list_tools()
    Path(tmp_path, "bwrap").write_text("#!/bin/sh\necho no namespaces >&2")
    Path(tmp_path, "bwrap").chmod(0o755)
    with pytest.raises(ConfigError, match="no namespaces"):
        await PythonSandbox().list_tools()


async def test_a_sandbox_that_stops_starting_is_an_outage(sandbox, monkeypatch, tmp_path):
    python = await sandbox()
    Path(tmp_path, "bwrap").write_text("#!/bin/sh\necho no namespaces left >&2")
    Path(tmp_path, "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OutageError, match="no namespaces left"):
        await python("1")


async def test_a_slow_start_does_not_count_against_the_call(sandbox, monkeypatch, tmp_path):
    python = await sandbox(timeout=0.5)
    Path(tmp_path, "bwrap").write_text(f'#!/bin/sh\n/bin/sleep 0.7\nexec {shutil.which("bwrap")} "$@"')
    Path(tmp_path, "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert await python("1") == "1"


async def test_child_processes_stop_between_calls_and_end_with_the_episode(sandbox):
    python = await sandbox()
    await python("import os, time\nif not os.fork(): time.sleep(40)")
    processes = jailed()[0].children(recursive=True)
    assert len(processes) == 2
    await until(lambda: all(each.status() == "stopped" for each in processes))
    await python.episode.context.aclose()
    await until(lambda: not any(map(about, processes)))


CORRECT = {
    "unittest": """
import unittest
class Sum(unittest.TestCase):
    def test(self): self.assertEqual(1 + 1, 2)
if __name__ == "__main__":
    unittest.main()
""",
    "argparse": "import argparse, sys; argparse.ArgumentParser().parse_args(); print('OK'); sys.exit(0)",
    "files": """
import os, shutil, tempfile, fcntl
with tempfile.TemporaryDirectory() as folder:
    with open(f"{folder}/a", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
    os.chmod(f"{folder}/a", 0o755); os.utime(f"{folder}/a", (1, 1)); os.symlink("a", f"{folder}/link")
    shutil.copy(f"{folder}/a", "b"); shutil.copytree(folder, "tree"); shutil.make_archive("all", "gztar", "tree")
shutil.unpack_archive("all.tar.gz", "again")
print("OK")
""",
    "parquet": """
import pandas as pd
pd.DataFrame({"a": ["OK"]}).to_parquet("t.parquet")
print(pd.read_parquet("t.parquet").a[0])
""",
    "threads": """
import threading
barrier = threading.Barrier(100)
threads = [threading.Thread(target=barrier.wait) for _ in range(100)]
[each.start() for each in threads], [each.join() for each in threads]
print("OK")
""",
    "pools": """
import multiprocessing, concurrent.futures
def double(x): return 2 * x
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool() as pool:
            assert pool.map(double, [1, 2]) == [2, 4]
    with concurrent.futures.ProcessPoolExecutor(8) as pool:
        assert pool.submit(double, 2).result() == 4
    child = multiprocessing.Process(target=print, args=["OK"])
    child.start(); child.join()
""",
    "subprocess": """
import subprocess, sys
assert subprocess.check_output("echo a | cat", shell=True) == b"a\\n"
subprocess.run([sys.executable, "-V"], check=True, stdout=subprocess.DEVNULL)
done = subprocess.run(["python", "-c", "import numpy; print('OK')"])
""",
    "own source": """
import doctest, inspect, pickle
class Point:
    ">>> 1 + 1\\n2"
assert type(pickle.loads(pickle.dumps(Point()))) is Point
assert inspect.getsource(Point).startswith("class Point")
assert doctest.testmod() == (0, 1)
print("OK")
""",
    "sqlite": """
import sqlite3
db = sqlite3.connect("db"); db.executescript("pragma journal_mode=wal; create table t(a); insert into t values('OK')")
print(*db.execute("select * from t").fetchone())
""",
    "asyncio": """
import asyncio
async def main():
    await (await asyncio.create_subprocess_exec("true")).wait()
    print(await asyncio.to_thread(str, "OK"))
asyncio.run(main())
""",
}


@pytest.mark.parametrize("name", CORRECT)
async def test_correct_code_passes(sandbox, name):
    reply = await (await sandbox(timeout=60))(CORRECT[name])
    assert reply.endswith("OK") and not reply.startswith("Error"), reply


async def test_a_logger_made_in_one_call_is_heard_in_the_next(sandbox):
    python = await sandbox()
    await python("import logging; logging.basicConfig()")
    assert await python("logging.error('heard')") == "ERROR:root:heard"


async def test_a_shell_pipeline_works_while_the_event_loop_is_busy(sandbox):
    python = await sandbox()
    running = asyncio.ensure_future(python("import os; status = os.system('echo a | cat | cat')"))
    while not running.done():
        time.sleep(0.03)
        await asyncio.sleep(0)
    assert running.result() == "a"
