"""Starting a vLLM server that only this user can reach, as a process that cannot outlive its owner."""

import asyncio
import json
import os
import re
import secrets
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import IO, Any, Self

from agentrl.engines.vllm.allowed_tokens import GUIDANCE, MAX_LOGPROBS
from agentrl.engines.vllm.client import Client
from agentrl.engines.vllm.engine import VllmEngine
from agentrl.engines.vllm.gpu_share import COLOCATED_SHARE, SHARE_FLAG
from agentrl.engines.vllm.model_facts import ModelFacts
from agentrl.errors import ConfigError, EngineError
from agentrl.private_apis.vllm import REPACKING_CLASS, REPACKING_FOLDER

LOOPBACK = "127.0.0.1"
START_SECONDS = 3600
"""It may have to download the model, and compile kernels."""
STOP_SECONDS = 3
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""What --max-lora-rank accepts."""
RESERVED_FLAGS = (
    "--host",
    "--port",
    "--uds",
    "--api-key",
    "--model",
    "--config",
    "--logprobs-mode",
    "--tensor-parallel-size",
    "-tp",
)

# The guard waits on a pipe, which closes when the server's owner dies, however that happens. It then ends the server's
# process group. SIGTERM comes first, so that shared memory is given back. $0 is the folder of its sockets.
_GUARDED = f"""
exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill 0; sleep {STOP_SECONDS}; rm -rf "$0"; kill -9 0) &
exec "$@" 3<&-
"""


@dataclass(frozen=True, kw_only=True)
class Launch:
    model: str
    python: str | None = None
    """By default, that of the process which starts it."""
    max_tokens: int | None = None
    dtype: str = "auto"
    threads: int = 0
    """For a server on the CPU. 0 is one on GPUs."""
    gpus: str | None = None
    """Their ids, unless Ray has assigned them."""
    tensor_parallel: int = 1
    pass_seconds: float = 0
    """How long a forward pass may take, beyond what any server is allowed before it counts as hung."""
    cache_gb: float | None = None
    transfer: str | None = None
    nccl_between_nodes: bool = False
    """The only reason for any of its sockets to leave loopback."""
    lora_rank: int = 0
    colocated: bool = False
    reports_experts: bool = False
    repacks_experts: bool = False
    """For a mixture that is trained on a CPU."""
    processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    args: str = ""
    log: Path | None = None

    def check(self) -> None:
        if self.python is None and not find_spec("vllm"):
            raise ConfigError(
                "vLLM is not installed here. In your agentrl checkout, run: pip install '.[vllm]', "
                "or name another environment's Python with --vllm-python"
            )
        if self.python and not shutil.which(self.python):
            raise ConfigError(f"vllm_python is {self.python!r:.200}, which is not a program")
        if self.transfer == "lora" and self.lora_rank > LORA_RANKS[-1]:
            raise ConfigError(f"vLLM takes adapters up to rank {LORA_RANKS[-1]}: use --weight-transfer disk")
        try:
            flags = [word.split("=")[0].replace("_", "-") for word in shlex.split(self.args)]
        except ValueError as error:
            raise ConfigError(f"cannot split vllm_args into words: {error}") from error
        if taken := [flag for flag in flags if flag in RESERVED_FLAGS]:
            raise ConfigError(f"vllm_args cannot hold {taken[0]}, which agentrl decides")

    def command(self, socket: str) -> list[str]:
        """The server's command line. The user's flags override the defaults, but not the fixed ones."""
        on_cpu = bool(self.threads)
        cache_gb = self.cache_gb or (2 if on_cpu else None)
        defaults = {
            # For Mistral's models, vLLM would prefer other files: another tokenizer, and for some other tensor names.
            **dict.fromkeys(["--config-format", "--load-format", "--tokenizer-mode"], "hf"),
            "--dtype": self.dtype,
            "--max-model-len": self.max_tokens,
            "--max-logprobs": MAX_LOGPROBS,
            "--structured-outputs-config": GUIDANCE,
            "--generation-config": "vllm",
            "--enforce-eager": on_cpu,
            "--no-enable-chunked-prefill": on_cpu,  # 0.32 dies there when it splits the prompt of a seeded request
            "--kv-cache-memory-bytes": cache_gb and int(cache_gb * 1e9),
            "--mm-processor-kwargs": self.processor_kwargs and json.dumps(self.processor_kwargs),
            "--enable-lora": self.transfer == "lora",
            "--enable-mixed-moe-lora-format": self.transfer == "lora",
            "--worker-extension-cls": self.repacks_experts and REPACKING_CLASS,
            "--enable-return-routed-experts": self.reports_experts and not on_cpu,  # it needs a runner that CPUs lack
            "--max-lora-rank": self.transfer == "lora" and min(r for r in LORA_RANKS if r >= self.lora_rank),
            "--weight-transfer-config": self.transfer in ("nccl", "ipc") and json.dumps({"backend": self.transfer}),
            "--enable-sleep-mode": self.colocated and not on_cpu,
            SHARE_FLAG: self.colocated and not on_cpu and COLOCATED_SHARE,
            "--disable-uvicorn-access-log": True,
        }
        fixed = {
            "--model": self.model,
            "--host": LOOPBACK,
            # Its API key does not guard the routes that change weights, but the socket's folder does.
            "--uds": socket,
            "--allowed-origins": "[]",
            "--tensor-parallel-size": self.tensor_parallel,
            "--distributed-executor-backend": self.tensor_parallel > 1 and "mp",
            "--logprobs-mode": "processed_logprobs",
            "--enable-scale-out": True,
        }
        program = [self.python or sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
        return [*program, *_words(defaults), *shlex.split(self.args), *_words(fixed)]

    def environment(self, key: str) -> dict[str, str]:
        # Ray adds its own packages to the path, and they must not shadow those of another environment.
        inherited = {name: value for name, value in os.environ.items() if not (self.python and name == "PYTHONPATH")}
        private = dict.fromkeys(["VLLM_HOST_IP", "VLLM_LOOPBACK_IP"], LOOPBACK) | {"GLOO_SOCKET_IFNAME": "lo"}
        switches = dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "VLLM_SERVER_DEV_MODE"], "1")
        variables = inherited | private | switches | {"VLLM_API_KEY": key}
        # FlashInfer builds its kernels with the `ninja` that is installed beside that Python.
        beside = Path(str(shutil.which(self.python or sys.executable))).parent
        variables["PATH"] = os.pathsep.join([*os.get_exec_path(), str(beside)])
        if self.transfer == "lora":
            variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if self.transfer == "ipc":
            variables["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # it takes IPC handles only as pickles
        if self.repacks_experts:
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), REPACKING_FOLDER]))
        if not self.nccl_between_nodes:
            variables["NCCL_SOCKET_IFNAME"] = "lo"
        if self.gpus is not None:
            variables["CUDA_VISIBLE_DEVICES"] = self.gpus
        if self.threads:
            variables = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"} | variables | {"OMP_NUM_THREADS": str(self.threads)}
        return variables


def _words(flags: Mapping[str, object]) -> list[str]:
    """A flag whose value is false is left out."""
    pairs = ([flag] if value is True else [flag, str(value)] for flag, value in flags.items() if value)
    return [word for pair in pairs for word in pair]


@dataclass(frozen=True)
class VllmServer:
    address: Client
    process: Popen[bytes]
    log: IO[bytes]
    log_start: int

    @classmethod
    @asynccontextmanager
    async def start(cls, launch: Launch) -> AsyncIterator[Self]:
        launch.check()
        key = secrets.token_hex(16)
        with (
            launch.log.open("a+b") if launch.log and launch.log.parent.is_dir() else tempfile.TemporaryFile() as log,
            tempfile.TemporaryDirectory(prefix="vllm-", ignore_cleanup_errors=True) as private,
        ):
            socket = f"{private}/api"
            log_start = log.tell()
            command = ["sh", "-c", _GUARDED, private, *launch.command(socket)]
            variables = launch.environment(key) | {"VLLM_RPC_BASE_PATH": private}
            process = Popen(command, env=variables, stdin=PIPE, stdout=log, stderr=STDOUT, start_new_session=True)
            try:
                server = cls(Client("http://localhost", key, socket, launch.pass_seconds), process, log, log_start)
                await server._listening()
                yield server
            finally:
                assert process.stdin
                process.stdin.close()
                await asyncio.to_thread(process.wait)

    async def ended(self) -> str:
        """Waits for the process to end, and says why it did."""
        while self.process.poll() is None:
            await asyncio.sleep(0.2)
        return f"vLLM exited with status {self.process.returncode}: {self._last_errors()}"

    async def _listening(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None:
            with suppress(EngineError, TimeoutError):
                await asyncio.wait_for(self.address.get("/v1/models"), 5)
                return
            if time.monotonic() > deadline:
                raise ConfigError(f"vLLM did not start within {START_SECONDS} s: {self._last_errors()}")
            await asyncio.sleep(0.25)
        raise ConfigError(await self.ended())

    def _last_errors(self) -> str:
        """The first errors near the log's end. A worker's comes first, and is the cause of those that follow."""
        size = os.fstat(self.log.fileno()).st_size
        text = os.pread(self.log.fileno(), 2**18, max(self.log_start, size - 2**18)).decode(errors="replace")
        errors = list(dict.fromkeys(re.findall(r"\b(?:\w*(?:Error|Exception)|error): .{1,400}", text)))
        where = f" (its log is {self.log.name})" if isinstance(self.log.name, str) else ""
        return ("; ".join(errors[:3]) or text.strip()[-400:]) + where


async def start_replica(launch: Launch, model: ModelFacts) -> VllmEngine:
    """For an engine's actor. The actor ends with its server, so the supervisor restarts both, with current weights."""

    def die(reason: object) -> None:
        print(reason, file=sys.stderr, flush=True)
        os._exit(1)

    async def watch(stack: AsyncExitStack) -> None:
        async with stack:
            die(await server.ended())

    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(VllmServer.start(launch))
        engine = await VllmEngine.connect(server.address, model, launch.transfer)
        engine.on_lost = die
        _watchers.append(asyncio.create_task(watch(stack.pop_all())))
    return engine


_watchers: list[asyncio.Task[None]] = []
"""The event loop alone would not keep a task alive."""
