"""The agent and the rewards that a recipe has for some tasks. `rescore` needs only these, and so loads no torch."""

from agentrl.errors import ConfigError
from agentrl.messages import Task
from agentrl.recipe import Recipe, check_agent
from agentrl.rewards import Rewards
from agentrl.rollouts.agent_loop import AgentLoop
from agentrl.rollouts.worker import Program
from agentrl.tasks import Source
from agentrl.trajectory import Trajectory


def program_of(recipe: Recipe, source: Source, *, needs_reward: bool) -> Program:
    agent = source.agent or recipe.agent
    check_agent(agent)
    reward = source.reward or recipe.reward
    if not reward and _is_judged_by_a_model(recipe):
        reward = _no_task_reward
    if needs_reward and not reward and not gives_rewards(agent):
        raise ConfigError("the recipe has no reward: give it `reward=`, or an env that has one")
    return Program(agent=agent, rewards=Rewards.of(reward), needs_reward=needs_reward or bool(reward))


def gives_rewards(agent: object) -> bool:
    """Whether episodes of this agent could have a reward before any reward function has run."""
    return not isinstance(agent, AgentLoop) or agent.env is not None


def _is_judged_by_a_model(recipe: Recipe) -> bool:
    from agentrl.trainers.algorithm import algorithm_named  # it loads torch

    return bool(recipe.reward_model) or algorithm_named(recipe.algorithm).has_own_signal()


async def _no_task_reward(trajectory: Trajectory, task: Task) -> float:
    """Lets an episode count as scored where a model, and no function, judges it."""
    return 0.0
