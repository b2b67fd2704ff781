import ipaddress
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from agentrl.cluster import ray_cluster
from agentrl.errors import ConfigError


def descendants():
    return psutil.Process().children(recursive=True)


def driver(script, *args, **variables):
    command = [sys.executable, "-c", "from agentrl.cluster import ray_cluster\n" + script, *args]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | variables
    )


def is_loopback(endpoint):
    return ipaddress.ip_address(endpoint.ip.removeprefix("::ffff:")).is_loopback


def test_a_private_ray_stays_on_loopback_with_a_home_of_its_own(ray_session):
    seen = ray_session.get(ray_session.remote(num_cpus=0)(lambda: (str(Path.home()), os.environ["PATH"])).remote())
    assert seen == (str(Path.home()), os.environ["PATH"])
    sockets = [connection for process in descendants() for connection in process.net_connections()]
    assert sockets
    assert all(is_loopback(end) for connection in sockets for end in (connection.laddr, connection.raddr) if end)
    [gcs] = (process.environ() for process in descendants() if process.name() == "gcs_server")
    assert (Path(gcs["HOME"]) / "ray_bootstrap_config.yaml").exists()
    assert Path(gcs["HOME"]).stat().st_mode & 0o077 == 0
    assert (gcs["RAY_AUTH_MODE"], gcs["RAY_USAGE_STATS_ENABLED"]) == ("token", "0")
    assert os.environ.get("RAY_AUTH_TOKEN_PATH") != gcs["RAY_AUTH_TOKEN_PATH"]


def test_an_inner_block_shares_the_cluster(ray_session):
    with ray_cluster():
        pass
    assert ray_session.is_initialized()
    with pytest.raises(ConfigError, match="private one"), ray_cluster("127.0.0.1:1"):
        pass


def test_joining_by_address_needs_the_token_and_leaves_the_cluster_running(ray_session):
    script = """
import os, sys, ray
from agentrl.errors import ConfigError
address, token, closed = sys.argv[1:]
for target, offered in [(closed, token), ("nonsense", token), (address, "wrong"), (address, token)]:
    os.environ["RAY_AUTH_TOKEN"] = offered
    try:
        with ray_cluster(target):
            print(ray.get_runtime_context().gcs_address)
    except ConfigError as error:
        print(str(error)[:12])
ray.init(address)
with ray_cluster():
    pass
print(ray.is_initialized())
"""
    address = ray_session.get_runtime_context().gcs_address
    [gcs] = (process.environ() for process in descendants() if process.name() == "gcs_server")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        arguments = (address, Path(gcs["RAY_AUTH_TOKEN_PATH"]).read_text(), f"127.0.0.1:{closed.getsockname()[1]}")
        output, _ = driver(script, *arguments, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0").communicate()
    assert output.splitlines() == ["cannot reach", "cannot reach", "cannot join ", address, "True"]
    assert ray_session.get(ray_session.put(1)) == 1


def test_nothing_is_left_after_a_normal_end_or_a_sigkill():
    script = """
import os, signal, threading
import ray  # before the block, when Ray has already read its settings

os.register_at_fork(after_in_child=lambda: os._exit(1))  # Python in a forked child can hang on another thread's objects
signal.signal(signal.SIGTERM, lambda *_: None)
before = dict(os.environ), signal.getsignal(signal.SIGTERM)
while True:
    block = ray_cluster()
    opener = threading.Thread(target=block.__enter__)  # Ray must outlive the thread that asked for it
    opener.start()
    opener.join()
    assert before == (dict(os.environ), signal.getsignal(signal.SIGTERM))
    signal.raise_signal(signal.SIGTERM)
    assert signal.alarm(0) == 0, "a handler of Ray's is about to abort a process that wants to save first"
    actor = ray.remote(num_cpus=0)(type("Idle", (), {})).remote()
    ray.get(actor.__ray_ready__.remote())
    print(ray.util.get_node_ip_address(), ray._private.worker._global_node.temp_dir, flush=True)
    input()
    block.__exit__(None, None, None)
    print("ended", flush=True)
    input()
"""
    with driver(script) as process:
        for killed in (False, True):
            address, folder = process.stdout.readline().split()
            started = psutil.Process(process.pid).children(recursive=True)
            assert address == "127.0.0.1"
            assert Path(folder).exists()
            if killed:
                process.kill()
            else:
                print(file=process.stdin, flush=True)
                assert process.stdout.readline() == "ended\n"
            deadline = time.monotonic() + 25
            while (left := [child for child in started if running(child)]) and time.monotonic() < deadline:
                time.sleep(0.1)
            assert not left
            assert not Path(folder).parent.exists()
            if not killed:
                print(file=process.stdin, flush=True)


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
