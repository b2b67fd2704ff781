"""Every attempt is on something that the test made, and is small enough to be harmless if it got through."""

import asyncio
import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import psutil
import pytest

from agentrl.errors import ConfigError, OutageError, TaskError
from agentrl.tools import ToolContext, Workspace
from agentrl.tools import workspace as workspace_module
from tests.tools.workspace_kit import marked, sleeper, until

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


@pytest.fixture
def shell(episode):
    """Starts an episode, and gives its tool as the model would use it."""

    async def start(task=None, **options):
        run = episode(*await Workspace(**options).list_tools(), task=task or {})

        def bash(command):
            return run.call("bash", command=command)

        bash.episode = run
        return bash

    return start


async def test_the_shell_lasts_for_one_episode(shell):
    bash, other = await shell({"files": {"src/a.txt": "é\n", "unused": None}}), await shell()
    assert await bash("cd src; X=1; export Y=2; twice() { echo $1$1; }; sleep 60 &") == "[no output]"
    assert await bash("if then") != "" and await bash("read line; exec >/dev/null") == "[no output]"
    assert await bash("cat a.txt; twice $X; printenv Y; jobs -p | wc -l; echo no >&2; false") == (
        "é\n11\n2\n1\nno\n[exit code 1]"
    )
    assert await bash("cat <<'END' > /tmp/x\n$HOME 'a' \"b\"\nEND\ncat /tmp/x") == "$HOME 'a' \"b\""
    assert await other("echo $PWD $X; ls -A . /tmp; grep -l sleep /proc/[0-9]*/comm") == (
        "/app\n.:\n\n/tmp:\n[exit code 1]"
    )


@pytest.mark.parametrize("command", ["exit 3", "kill -9 $$", "set -e; false", "exec true", "kill -9 0"])
async def test_a_shell_that_ends_is_replaced_in_the_same_folder(shell, command):
    bash = await shell()
    await bash('mkdir "it\'s"; cd it*; echo kept > file')
    assert "[the shell exited]" in await bash(command)
    note, content = (await bash("cat file")).splitlines()
    assert note.startswith("[new shell") and content == "kept"


async def test_real_programs_work(shell):
    test = "import numpy, multiprocessing\ndef test_it():\n    assert multiprocessing.Pool(2).map(abs, [-1]) == [1]\n"
    bash = await shell(files={"test_it.py": test, "run.sh": "#!/bin/sh\nyes | head -1"})
    assert "1 passed" in await bash("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -q")
    assert await bash("./run.sh; tar cf /tmp/a.tar . && tar xf /tmp/a.tar -C /opt; cp -a run.sh b; whoami") == "y\nroot"
    await bash("python -m http.server 80 -b 127.0.0.1 &> /dev/null &")
    fetch = "until exec 3<>/dev/tcp/localhost/80; do sleep 0.05; done 2>/dev/null; printf 'GET /b\\n\\n' >&3; cat <&3"
    assert "yes | head" in await bash(fetch)


async def test_a_folder_is_seen_whole_and_never_changed(shell, tmp_path):
    (folder := tmp_path / "a,b:c" / "sub").mkdir(parents=True)
    (folder / "file").write_text("old")
    (folder.parent / "large").write_bytes(bytes(3 * 2**20))
    options = {"folder": lambda task: task["repo"], "disk_mb": 1, "setup": "echo set > up"}
    bash, other = [await shell({"repo": str(folder.parent)}, **options) for _ in range(2)]
    assert await bash("echo er >> sub/file; cat sub/file up; wc -c < large; rm -r sub; mkdir sub; ls sub") == (
        "older\nset\n3145728"
    )
    assert await other("cat sub/file") == (folder / "file").read_text() == "old"
    assert sorted(each.name for each in folder.parent.iterdir()) == ["large", "sub"]


@pytest.mark.slow
def test_a_folder_that_cannot_be_an_overlay_is_copied(tmp_path):
    """As for one with a mount inside it, which this makes in a namespace of its own."""
    (tmp_path / "inner").mkdir()
    (tmp_path / "large").write_bytes(bytes(2 * 2**20))
    code = "import sys, agentrl; print(agentrl.tools.Workspace(folder=sys.argv[1], disk_mb=1).open().bash(sys.argv[2]))"
    command = "stat -fc %T .; wc -c < large; echo new > inner/file && rm large"
    namespace = ["bwrap", "--unshare-user", "--dev-bind", "/", "/", "--cap-add", "ALL", "--tmpfs", tmp_path / "inner"]
    output = subprocess.check_output([*namespace, sys.executable, "-c", code, tmp_path, command], text=True)
    assert output.split() == ["tmpfs", "2097152"] and (tmp_path / "large").exists()


async def test_an_image_is_the_whole_file_system(shell, tmp_path):
    libraries = [word for word in subprocess.check_output(["ldd", "/bin/bash"], text=True).split() if word[0] == "/"]
    for path in ("/bin/bash", *libraries):
        (copy := tmp_path / "image" / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    (outside := tmp_path / "outside").mkdir()
    (tmp_path / "image/app").symlink_to(outside)
    bash = await shell(image=tmp_path / "image", files={"seed": "1"})
    assert await bash("echo new > /bin/new; echo /bin/* $(< seed)") == "/bin/bash /bin/new 1"
    assert not (tmp_path / "image/bin/new").exists() and not any(outside.iterdir())


async def test_nothing_of_the_machine_is_visible_or_writable(shell, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("answer")
    monkeypatch.setenv("WORKSPACE_TEST_SECRET", "answer")
    (shown := tmp_path / "shown").mkdir()
    bash = await shell(read_only=[shown])
    for path in (secret, __file__, f"/proc/1/root{secret}", f"/proc/{os.getpid()}/environ"):
        assert "No such file" in await bash(f"cat {path}")
    assert "answer" not in await bash("env; cat /proc/*/environ")
    for folder in (shown, "/usr", "/usr/local/bin", "/etc", "/dev"):
        assert "Read-only" in await bash(f"touch {folder}/new")
    for folder in ("/usr", "/etc", "/lib", "/tests", "/logs", "/logs/verifier", "/proc", "/dev"):
        assert "exit code" in await bash(f"mv {folder} {folder}2")
    assert await bash("unshare -U true 2>/dev/null || echo refused") == "refused"
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f": < /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert "refused" in await bash(connect)
        assert await (await shell(network=True))(connect) == "[no output]"


def test_reading_and_writing_stay_inside(tmp_path):
    (secret := tmp_path / "secret").write_text("answer")
    with Workspace().open() as files:
        files.bash(f"ln -s {secret} link; ln -s ../../../../../..{tmp_path} up; mkfifo pipe; truncate -s 1T huge")
        for path in ("link", "up/secret", f"../../../..{secret}"):
            with pytest.raises(FileNotFoundError):
                files.read(path)
        for path in ("pipe", "huge", "/tmp"):
            with pytest.raises(OSError, match=r"regular|larger"):
                files.read(path)
        files.write(secret, b"\xffinner")
        assert files.read_bytes("link") == b"\xffinner" and secret.read_text() == "answer"
    with pytest.raises(ConfigError, match="closed"):
        files.run("true")


@pytest.mark.parametrize("command", ["{sleep}; touch late", "while true; do {sleep}; done", "while :; do :; done"])
async def test_a_timeout_ends_only_the_command(shell, command):
    bash = await shell(timeout=0.5)
    server, stuck = sleeper(), sleeper()
    await bash(f"X=kept; {server} &")
    reply = await bash("echo began; " + command.format(sleep=f"(setsid {stuck} &); {stuck}"))
    assert reply.startswith("Error: bash timed out") and "began" in reply
    assert bash.episode.counters["tool_timeouts"] == 1
    assert await bash("echo $X; ls") == "kept"
    assert marked(server) and not marked(stuck)


@pytest.mark.parametrize("command", ["kill -STOP $$", "trap '' USR1; while :; do :; done"])
async def test_a_timeout_holds_whatever_the_command_does(shell, command):
    bash = await shell(timeout=0.3)
    assert "timed out" in await bash(command)
    assert (await bash("echo back")).endswith("gone]\nback")


HOLD = "python -S -c 'import time; held = b\"x\" * {} * 2**20; time.sleep(30)'"
SHARE = "python -S -c 'import mmap, time; m = mmap.mmap(-1, 99 << 20); [m.write(bytes(1 << 20)) for _ in range(99)]"
SPAWN = "python -S -c 'import os\nfor n in range(40): print(n, flush=True); os.fork() or os._exit(0)'"


@pytest.mark.parametrize(
    ("command", "outcome"),
    [
        (HOLD.format(100), "MemoryError"),
        (f"for i in 1 2 3; do {HOLD.format(30)} & done; wait", "too much memory"),
        (SHARE + "; time.sleep(30)'", "too much memory"),
        ("head -c 3M /dev/zero > a; head -c 3M /dev/zero > /dev/shm/b", "No space left"),
        ("python -S -c 'for n in range(11000): open(str(n), \"w\")'", "No space left"),
        (SPAWN, "\n8\nTraceback"),  # with bash and Python, that makes 10
        ("yes | head -c 20M", "bytes cut]"),
        ("nproc; taskset -c 0-63 true", "1\ntaskset: failed"),
    ],
    ids=["memory", "memory together", "shared memory", "disk", "files", "processes", "output", "cores"],
)
async def test_limits_hold_and_the_episode_goes_on(shell, command, outcome):
    bash = await shell(memory_mb=64, disk_mb=4, processes=10, max_output=1000, timeout=25)
    reply = await bash(command)
    assert outcome in reply and len(reply) <= 1000
    assert (await bash("echo alive")).endswith("alive")


def test_memory_is_limited_between_commands_and_during_another():
    with Workspace(memory_mb=64).open() as files:
        for wait in (lambda: time.sleep(0.1), lambda: files.run("sleep 0.1")):
            witness = sleeper()
            files.bash(f"{witness} & for i in 1 2 3; do (sleep 0.1; {HOLD.format(30)}) & done")
            deadline = time.monotonic() + 20
            while marked(witness) and time.monotonic() < deadline:
                wait()
            assert "too much memory" in files.bash("true")


def test_a_command_of_its_own_is_out_of_the_shells_reach(tmp_path):
    (tmp_path / "hidden").write_text("answer")
    with Workspace(processes=6).open() as files:
        files.bash("while :; do read -r text < /tests/hidden; echo $text /proc/*/root/tests/*; done >seen 2>&- &")
        files.bash("cat() { :; }; PATH=/tmp; for i in 1 2 3 4; do /bin/sleep 60 & done")
        job = sleeper()
        result = files.run(f"cat /tests/hidden; sleep 0.2; echo 1 > /logs/verifier/reward.txt; {job} &", tests=tmp_path)
        assert (result.exit_code, result.output, result.reports) == (0, "answer", {"reward.txt": b"1\n"})
        assert not marked(job) and set(files.read("seen").split()) == {"/proc/*/root/tests/*"}
        assert files.run(job, timeout=0.1).timed_out and not marked(job)


def test_a_command_reaches_only_its_base_url():
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(self.path)
            body = self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.upper())

    client = """
import http.client, os, sys
host, base = os.environ["OPENAI_BASE_URL"].removeprefix("http://").split("/", 1)
for path in sys.argv[1:]:
    connection = http.client.HTTPConnection(host)
    connection.request("POST", f"/{base}{path}", "hello")
    response = connection.getresponse()
    print(response.read().decode() if response.status == 200 else response.status)
"""
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        Workspace(files={"client.py": client}).open() as files,
    ):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/sessions/mine/v1"
        for _ in range(2):
            result = files.run("python client.py /chat/completions /../reward /%2e%2e/reward 2/messages", base_url=url)
            assert result.output.split() == ["HELLO", "403", "403", "403"]
        assert "refused" in files.run(f": < /dev/tcp/127.0.0.1/{server.server_port}").output
        server.shutdown()
    assert seen == ["/sessions/mine/v1/chat/completions"] * 2


async def test_nothing_is_left_when_an_episode_ends_in_mid_command(shell):
    me, job = psutil.Process(), sleeper()
    await (await shell()).episode.context.aclose()
    before = (set(me.children(recursive=True)), me.num_fds(), Path("/proc/self/mountinfo").read_text())
    bash = await shell()
    running = asyncio.ensure_future(bash(f"(setsid nohup {job} &); {job}"))
    await until(lambda: len(marked(job)) == 2)
    running.cancel()
    await bash.episode.context.aclose()
    assert not marked(job)
    assert (set(me.children(recursive=True)), me.num_fds(), Path("/proc/self/mountinfo").read_text()) == before


async def test_resting_ends_commands_that_have_not_begun_too():
    async with Workspace().open() as files:
        waiting = [asyncio.ensure_future(files.arun(sleeper(), timeout=100)) for _ in range(3)]
        await asyncio.sleep(0)
        await asyncio.wait_for(files.rest(), 50)
        assert [result.exit_code for result in await asyncio.gather(*waiting)] == [137] * 3
        assert (await files.arun("sleep 0.1; echo on")).output == "on\n"


OWNER = """
import os, sys, time
from agentrl.tools import Workspace
files = Workspace().open()
files.bash(f"echo > file; (setsid {sys.argv[1]} &)")
if os.fork() == 0:  # as a data loader would; it keeps the keeper's socket open
    sys.stdin.read()
    os._exit(0)
files.run(sys.argv[1])
"""


@pytest.mark.parametrize("with_keeper", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_nothing_is_left_after_sigkill(tmp_path, with_keeper):
    job = sleeper()
    variables = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", OWNER, job], stdin=subprocess.PIPE, env=variables) as owner:
        await until(lambda: len(marked(job)) == 2)
        [keeper] = [each for each in psutil.Process(owner.pid).children() if "keeper.main" in str(each.cmdline())]
        everything = [keeper, *keeper.children(recursive=True)]
        if with_keeper:
            keeper.kill()
        owner.kill()
        await until(lambda: not any(map(is_alive, everything)))
    assert len(everything) >= 9 and not any(tmp_path.iterdir())


def is_alive(process):
    try:
        return process.is_running() and process.status() != "zombie"
    except psutil.NoSuchProcess:
        return False


async def test_other_tools_share_the_workspace_and_it_can_go_to_another_process(episode):
    workspace = cloudpickle.loads(cloudpickle.dumps(Workspace(concurrency=2)))

    def edit(path: str, text: str, context: ToolContext) -> None:
        """Write a file."""
        workspace.of(context).write(path, text)

    run = episode(edit, *await workspace.list_tools())
    replies = await run.send(("edit", '{"path": "a/b", "text": "hi"}'), ("bash", '{"command": "cat a/b"}'))
    assert replies[1] == "hi"


async def test_without_a_working_sandbox_it_refuses_and_says_what_to_install(shell, monkeypatch, tmp_path):
    bash = await shell()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="apt install bubblewrap"):
        await Workspace().list_tools()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces here >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(OutageError, match="no namespaces here"):
        await bash("true")
    monkeypatch.setattr(workspace_module, "_has_started", False)
    with pytest.raises(ConfigError, match=r"no namespaces here.*apt install bubblewrap"):
        await Workspace().list_tools()


@pytest.mark.parametrize(
    "options",
    [
        {"memory_mb": 0},
        {"disk_mb": "big"},
        {"timeout": 0},
        {"workdir": "app"},
        {"folder": "/no/such"},
        {"image": Path(__file__).parent},
        {"files": ["a"]},
        {"read_only": "/opt"},
        {"env": {"A": "x\0--bind"}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ConfigError):
        Workspace(**options)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"files": {"a": 1}}, "text or bytes"),
        ({"files": {"a": "", "a/b": ""}}, "File exists"),
        ({"files": {"/usr/bin/ls": ""}}, "Read-only"),
        ({"setup": "echo broken; false"}, "exit code 1: broken"),
    ],
)
def test_a_task_that_cannot_start_says_why(task, cause):
    with pytest.raises(TaskError, match=cause), Workspace(setup=lambda task: task.get("setup")).open(task):
        pass
