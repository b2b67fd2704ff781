"""Two Ray nodes, each in namespaces of its own, joined by one virtual cable and to nothing else."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.distributed.driver import wait_until

HEAD, OTHER, PORT = "10.77.0.1", "10.77.0.2", 6379
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]

GPUS_OF_ENGINES = """
import sys, ray
from agentrl.cluster import ray_cluster
from agentrl.cluster.placement import plan_layout
from agentrl.cluster.reservation import reserve
from tests.distributed.demand import demand

class Engine:
    def place(self):
        return f"{ray.util.get_node_ip_address()}:{ray.get_gpu_ids()[0]}"

wanted = demand(workers=1, engines=2)
layout = plan_layout(wanted, [2, 1], driver_has_gpu=True)
with ray_cluster(sys.argv[1]), reserve(wanted, layout) as places:
    engines = [ray.remote(num_cpus=0, **place)(Engine).remote() for place in places.engines]
    print(*sorted(ray.get([engine.place.remote() for engine in engines])))
"""


def new_node(stack):
    """Its first process, whose end takes every other with it, and the words that run a command there."""
    outer = stack.enter_context(subprocess.Popen([*UNSHARE, "sleep", "infinity"]))
    stack.callback(outer.kill)
    [first] = wait_until(lambda: [child for child in psutil.Process(outer.pid).children() if child.name() == "sleep"])
    return first.pid, ["nsenter", "--target", str(first.pid), "--net", "--pid", "--mount", f"--wd={Path.cwd()}"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_two_nodes_train(driver, tmp_path):
    if os.geteuid() or not all(map(shutil.which, ["unshare", "nsenter", "ip"])) or subprocess.call([*UNSHARE, "true"]):
        pytest.skip("needs root, iproute2 and namespaces")
    address = f"{HEAD}:{PORT}"
    env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "HF_HUB_OFFLINE": "1"}
    env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/mnt"}
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # in HOME, it keeps Ray from probing for a cloud

    with ExitStack() as stack:
        (_, head), (other_pid, other) = new_node(stack), new_node(stack)
        subprocess.check_call(
            [
                "nsenter",
                "--target",
                head[2],
                "--net",
                *f"ip link add wire type veth peer name wire netns {other_pid}".split(),
            ]
        )
        # The recipe, and the module beside it, exist on the head only.
        subprocess.check_call([*other, "mount", "-t", "tmpfs", "none", driver.recipe.parent])
        # The GPUs are only labels, for Ray to hand out.
        roles = [
            (head, HEAD, ["--head", f"--port={PORT}", "--include-dashboard=false", "--num-gpus=2"]),
            (other, OTHER, [f"--address={address}", "--num-gpus=1"]),
        ]
        for inside, ip, _ in roles:
            setup = f"ip link set lo up; ip address add {ip}/24 dev wire; ip link set wire up; mount -t tmpfs none /mnt"
            subprocess.check_call([*inside, "sh", "-ec", setup])
            assert b"default" not in subprocess.check_output([*inside, "ip", "route"])
        for inside, ip, role in roles:
            start = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--node-ip-address={ip}", "--num-cpus=1"]
            subprocess.check_call([*inside, *start, *role], env=env | {"HOME": str(tmp_path)})

        flags = ["--ray-address", address, "--workers", 2, "--shards", 2, "--engines", 2]
        driver.start("--steps", 6, *flags, prefix=head, env=env)
        assert driver.process.wait(600) == 0, driver.log.read_text()
        assert len({episode.trajectory.counters["network"] for episode in driver.assert_whole(6)}) == 2

        places = subprocess.check_output([*head, sys.executable, "-c", GPUS_OF_ENGINES, address], env=env, text=True)
        assert places.split()[-2:] == [f"{HEAD}:1", f"{OTHER}:0"]
