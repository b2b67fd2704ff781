# The public names. `__init__.py` reads this list too, and loads each name on first use.
# isort: skip_file
# ruff: noqa: F401

from . import chat, envs, rewards, store, tasks, testing, tools
from .chat import ChatFormat as ChatFormat
from .commands.rescore import arescore as arescore, rescore as rescore
from .commands.rollout import aevaluate as aevaluate, arollout as arollout, evaluate as evaluate, rollout as rollout
from .commands.serve import (
    aserve as aserve,
    serve as serve,
    serve_in_background as serve_in_background,
    serving as serving,
)
from .commands.train import atrain as atrain, train as train
from .engines.embedded.engine import EmbeddedEngine as EmbeddedEngine
from .envs import Env as Env, Step as Step
from .errors import (
    AgentRLError as AgentRLError,
    ConfigError as ConfigError,
    OutageError as OutageError,
    TaskError as TaskError,
)
from .messages import Message as Message, Task as Task
from .recipe import Recipe as Recipe
from .rewards import Reward as Reward
from .rollouts.agent_loop import AgentLoop as AgentLoop
from .rollouts.session import Session as Session
from .rollouts.worker import AgentLoopWorker as AgentLoopWorker
from .runs.result import Run as Run, dataframe as dataframe
from .sampling import Sampling as Sampling
from .tasks import Source as Source
from .tools import ToolContext as ToolContext, tool as tool
from .trajectory import Segment as Segment, StopReason as StopReason, Trajectory as Trajectory
