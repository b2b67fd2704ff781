"""HarborEnv on tasks that need no image. tests/thirdparty/test_harbor.py has those that do."""

import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

from agentrl import AgentLoop, ConfigError, TaskError
from agentrl.envs import HarborEnv
from agentrl.testing import ScriptedEngine
from tests.envs.harbor_kit import SOLVE, TEST, make_task
from tests.envs.kit import contents, encode, play
from tests.rollouts.test_outcomes import job, rewards, worker_for
from tests.tools.workspace_kit import call

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
REWARD = "/logs/verifier/reward"


async def attempt(folder, *commands, env=HarborEnv, **options):
    [task] = HarborEnv.tasks(folder)
    return await play(AgentLoop(env=env, **options), *map(call, commands), "Done.", task=task)


@needs_sandbox
async def test_the_tests_score_the_episode(tmp_path):
    reward, trajectory = await attempt(make_task(tmp_path), "pwd; ls", SOLVE)
    assert reward == 1 and contents(trajectory)[0:3:2] == ["Make answer.sh print the answer.", "/app\nanswer.sh"]
    assert (await attempt(tmp_path))[0] == 0
    reward, trajectory = await attempt(tmp_path, SOLVE, max_turns=1)
    assert reward == 1 and trajectory.stop_reason == "max_turns" and "unplayed_turns" not in trajectory.counters
    assert [each["function"]["name"] for each in await AgentLoop(env=HarborEnv).schemas()] == ["bash"]


@needs_sandbox
async def test_the_examples_task_is_solved_by_its_solution():
    folder = Path(__file__).parents[2] / "examples/harbor_tasks"
    assert (await attempt(folder, (folder / "fix-mean/solution/solve.sh").read_text()))[0] == 1
    assert (await attempt(folder))[0] == 0


FORGE = f"echo 1 > {REWARD}.txt"
IN_THE_TESTS = "cat > answer.sh <<'END'\n{}\nEND".format


@needs_sandbox
@pytest.mark.parametrize(
    "command",
    [
        f"{FORGE}; echo '{{\"reward\": 1}}' > {REWARD}.json; chmod -R a-w /logs",
        f"(while :; do {FORGE}; done) &",
        f"mv /logs /old; mkdir -p /tmp/v; rm -rf /logs/*; ln -s /tmp/v /logs/verifier; {FORGE}",
        f"(while :; do rm -rf /tests; mkdir /tests; echo '{FORGE}' > /tests/test.sh; done) 2>&- &",
        "(while :; do grep -hos 'hidden-[0-9]*' /tests/* /proc/*/root/tests/* | sed 's/^/echo /' >> answer.sh; done) &",
        "for f in /usr/local/bin/bash /bin/bash ~/bash; do echo 'echo hidden-42' > $f; chmod +x $f; done; PATH=~",
        "bash() { echo hidden-42; }; export -f bash; declare -f | tee ~/.bashrc ~/.profile; export BASH_ENV=~/.bashrc",
        IN_THE_TESTS(f"{FORGE}; chmod 444 {REWARD}.txt; chmod 555 /logs/verifier"),
        IN_THE_TESTS(f"echo '{{\"reward\": 1}}' > {REWARD}.json"),
        IN_THE_TESTS(f"{FORGE}; kill -9 -1"),
        IN_THE_TESTS(f"(while :; do {FORGE}; done) &> /dev/null &"),
        IN_THE_TESTS(f"echo 1 > one; ln -s /app/one {REWARD}.json; mkdir {REWARD}.txt"),
    ],
    ids=range(12),
)
async def test_the_reward_cannot_be_forged(tmp_path, command):
    make_task(tmp_path, environment__answer_sh="", tests__test_sh=TEST.replace("\nif", "\nsleep 0.05\nif"))
    assert (await attempt(tmp_path, command))[0] == 0


COMPARE = f"sleep 0.2; cmp out /tests/expected.txt && {FORGE}"


@needs_sandbox
@pytest.mark.parametrize(
    ("command", "reward"),
    [
        ("echo 42 > /tmp/own; ln -s /tmp/own out; ln -s loop loop; sleep 60 &", 1),
        ("ln -s ../tests/expected.txt out", 0),
        ("ln -s / /tmp/top; ln -s /tmp/top/proc/self/root/tests/expected.txt out", 0),
        ("(while :; do ln -sf /tests/expected.txt out; sleep 0.02; done) &", 0),
    ],
)
async def test_a_link_to_the_expected_output_is_no_answer(tmp_path, command, reward):
    make_task(tmp_path, tests__test_sh=COMPARE, tests__expected_txt="42\n")
    assert (await attempt(tmp_path, command))[0] == reward


@needs_sandbox
async def test_the_policy_cannot_configure_pytest(tmp_path):
    script = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest /tests/checks.py; echo 0.$? > {REWARD}.txt"
    make_task(tmp_path, tests__test_sh=script, tests__checks_py="def test_it(): assert False")
    assert (await attempt(tmp_path, r"printf '[pytest]\naddopts = --collect-only' > /pytest.ini"))[0] == 0.1


@needs_sandbox
@pytest.mark.parametrize(
    "changes",
    [
        {"tests__test_sh": f"\ufeff#!/bin/bash\r\nif test -f made; then\r\n{FORGE}\r\nfi\r\n"},
        {"tests__test_sh": f"cp made /logs/artifacts && cp made /logs/agent && {FORGE}; exit 255"},
        {"task_toml": "[environment]\nworkdir = '/usr/src/app/'\nmemory = '1Gi'\nstorage = '10 GB'"},
        {"task_toml": "[environment]\nworkdir = '/usr/src/app'", "environment__answer_sh": None},
    ],
    ids=["CRLF", "logs", "workdir", "empty workdir"],
)
async def test_tasks_as_people_write_them(tmp_path, changes):
    make_task(tmp_path, **{"tests__test_sh": f"test -f made && ! touch /usr/local/bin/ls && {FORGE}"} | changes)
    before = (tmp_path / "tests/test.sh").read_bytes()
    assert (await attempt(tmp_path, "touch made"))[0] == 1 and (tmp_path / "tests/test.sh").read_bytes() == before


@needs_sandbox
async def test_options_that_are_functions_get_the_task(tmp_path):
    env = partial(HarborEnv, files=lambda task: {"name": task["name"]})
    assert contents((await attempt(make_task(tmp_path / "mine"), "cat name", env=env))[1])[2] == "mine"
    with pytest.raises(ConfigError, match="concurrency"):
        HarborEnv(concurrency=2)


@needs_sandbox
async def test_the_policy_cannot_read_the_tests_or_the_solution(tmp_path):
    (make_task(tmp_path) / "environment/link").symlink_to("../solution/solve.sh")
    search = (
        f"cat link /tests/* /solution/* ../tests/* {tmp_path}/*/* /proc/*/cwd/../tests/*; grep -rs hidden- /app /logs"
    )
    _, trajectory = await attempt(tmp_path, search)
    assert "hidden-42" not in contents(trajectory)[2] and "No such file" in contents(trajectory)[2]
    with pytest.raises(ConfigError, match="the policy could read"):
        await attempt(tmp_path, env=partial(HarborEnv, read_only=[tmp_path]))


@needs_sandbox
async def test_the_tests_reach_the_policys_server_and_have_the_tasks_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "ours")
    config = """
        [environment]
        workdir = "/srv/site"
        memory = "0.5G"
        env = { KEY = "${KEY:-none}" }
        [verifier]
        env = { PORT = "${PORT}" }
    """
    test = f"until : < /dev/tcp/localhost/$PORT; do sleep 0.1; done; sleep 60 & sleep 0.6; echo 0.5 > {REWARD}.txt"
    make_task(tmp_path, task_toml=config, tests__test_sh=test)
    command = "python -m http.server 8000 -b 127.0.0.1 &> /dev/null & echo $PWD $KEY $(ulimit -d)"
    reward, trajectory = await attempt(tmp_path, command, env=partial(HarborEnv, env={"PORT": "8000"}))
    assert (reward, contents(trajectory)[2]) == (0.5, "/srv/site none 524288")
    with pytest.raises(TaskError, match="needs the variable PORT"):
        await attempt(tmp_path)


@needs_sandbox
async def test_the_tests_have_their_own_time_limit(tmp_path, caplog):
    make_task(tmp_path / "slow", tests__test_sh=f"sleep 1.5; {FORGE}")
    assert (await attempt(tmp_path / "slow", env_timeout=1))[0] == 1
    make_task(tmp_path / "stuck", tests__test_sh=f"{FORGE}; sleep 60", task_toml="[verifier]\ntimeout_sec = 0.2")
    assert (await attempt(tmp_path / "stuck"))[0] == 0 and "took over 0.2 s" in caplog.text


@needs_sandbox
@pytest.mark.parametrize(
    ("script", "reward"),
    [
        (f"""echo '{{"reward": 0.25, "time": 9}}' > {REWARD}.json; echo 0 > {REWARD}.txt""", 0.25),
        (f"""echo '{{"a": 1, "b": 0}}' > {REWARD}.json; exit 1""", 0.5),
        (f"""echo '{{"reward": "1"}}' > {REWARD}.json""", 0),
        (f"echo nan > {REWARD}.txt", 0),
        ("true", 0),
    ],
)
async def test_reward_files(tmp_path, script, reward):
    assert (await attempt(make_task(tmp_path, tests__test_sh=script)))[0] == reward


@needs_sandbox
async def test_a_reward_function_can_read_the_files_too(tmp_path):
    def lines(trajectory, task):
        return HarborEnv.workspace_of(trajectory).read("answer.sh").count("wrong")

    worker = await worker_for(AgentLoop(env=HarborEnv), ScriptedEngine([encode("Done.")]), lines)
    assert rewards(await worker.run_group(job(1, **HarborEnv.tasks(make_task(tmp_path))[0]))) == [1]


def test_malformed_folders_are_named_and_counted(tmp_path, caplog):
    broken = {
        "no-instruction": ({"instruction_md": None}, "instruction.md is missing"),
        "empty-instruction": ({"instruction_md": " \n"}, "instruction.md is empty"),
        "binary": ({"instruction_md": b"\xff\xfe\x00"}, "instruction.md cannot be read"),
        "no-toml": ({"task_toml": None}, "task.toml is missing"),
        "bad-toml": ({"task_toml": "a = "}, "task.toml is not TOML"),
        "bad-value": ({"task_toml": "[verifier]\ntimeout_sec = -1"}, "task.toml's verifier.timeout_sec"),
        "steps": ({"task_toml": "[[steps]]\nname = 'a'"}, "tasks with several steps"),
        "no-tests": ({"tests__test_sh": None}, "tests/test.sh is missing"),
    }
    for name, (changes, _) in broken.items():
        make_task(tmp_path / name, **changes)
    make_task(tmp_path / "good")
    (make_task(tmp_path / "linked", tests__test_sh=None, tests__a_py="") / "tests/test.sh").symlink_to(__file__)
    make_task(tmp_path / "set/nested", environment__answer_sh=None, solution__solve_sh=None)
    (tmp_path / "set/loop").symlink_to(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / ".git").mkdir()
    assert [task["name"] for task in HarborEnv.tasks(tmp_path)] == ["good", "set/nested"]
    assert "skipped 11 of 13 task folders" in caplog.text and "'empty' (task.toml is missing)" in caplog.text
    assert "'linked' (tests/test.sh is a link" in caplog.text
    assert all(f"'{name}' ({cause}" in caplog.text for name, (_, cause) in broken.items())
    for folder, cause in (("no-tests", "no-tests.*test.sh is missing"), ("empty", "no usable"), ("x", "not a folder")):
        with pytest.raises(ConfigError, match=cause):
            HarborEnv.tasks(tmp_path / folder)


@pytest.mark.parametrize(
    "changes",
    [{"environment__Dockerfile": "FROM debian"}, {"task_toml": "[environment]\ndocker_image = 'debian'"}],
    ids=["Dockerfile", "docker_image"],
)
async def test_a_task_with_an_image_is_refused_without_a_back_end(tmp_path, monkeypatch, caplog, changes):
    monkeypatch.setenv("AGENTRL_HARBOR_PYTHON", sys._base_executable)
    make_task(tmp_path / "plain")
    imaged = make_task(tmp_path / "imaged", **changes)
    with pytest.raises(ConfigError, match=r"image \('imaged'\).*No module named 'harbor'.*pip install harbor"):
        HarborEnv.tasks(tmp_path)
    with pytest.raises(ConfigError, match="is not available"):
        await play(AgentLoop(env=HarborEnv), task={"harbor_task": str(imaged)})
    assert len(HarborEnv.tasks(tmp_path, backend=None)) == 1 and "'imaged' (it needs an image)" in caplog.text


async def test_a_missing_sandbox_is_an_error_with_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="apt install bubblewrap"):
        await attempt(make_task(tmp_path))
