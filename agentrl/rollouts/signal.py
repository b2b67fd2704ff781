"""Whether some groups hold anything to learn from, and the likely cause if they do not."""

from collections.abc import Callable, Sequence

from agentrl.rollouts.group import Group
from agentrl.rollouts.summary import Summary
from agentrl.trajectory import StopReason


def count_informative(groups: Sequence[Group], *, compares_episodes: bool) -> int:
    """The groups whose rewards differ. With a critic as the baseline, rewards only need to differ across the groups."""
    if compares_episodes:
        return sum(group.rewards_differ for group in groups)
    return sum(bool(group.rewards) for group in groups) if Group.joined(groups).rewards_differ else 0


def likely_cause(groups: Sequence[Group], pass_reward: float) -> str:
    """Why no group's rewards differ, and what to try."""
    episodes = [summary for group in groups for summary in group.episodes.values()]
    rewards = [reward for group in groups for reward in group.rewards.values()]

    def most(holds: Callable[[Summary], object]) -> bool:
        return 2 * sum(bool(holds(summary)) for summary in episodes) > len(episodes)

    if rewards and min(rewards) >= pass_reward:
        return "every episode passes already. Try harder tasks"
    if most(lambda summary: summary.get("error")):
        return f"most episodes end in an error, such as {next(filter(None, (group.problem for group in groups)))}"
    causes = []
    # Tools come first: a model that cannot use them rambles or retries, and so also runs into the limits.
    if most(lambda summary: summary["counters"].get("tool_errors")):
        causes.append("most episodes have tool calls that fail. Read the errors that the tools give")
    elif most(lambda summary: summary.get("offered_tools") and not summary.get("called_tools")):
        causes.append("the model makes almost no tool calls. Try a worked example in the prompt, or sft first")
    if most(lambda summary: summary["stop_reason"] == StopReason.TIMEOUT):
        causes.append("most episodes time out. Try a higher episode_timeout or env_timeout")
    if most(lambda summary: summary["stop_reason"] == StopReason.MAX_TOKENS):
        causes.append("most episodes fill their context. Try a higher max_tokens")
    if most(lambda summary: summary["stop_reason"] == StopReason.MAX_NEW_TOKENS):
        causes.append("most replies are cut at their limit. Try a higher max_new_tokens")
    if most(lambda summary: summary["stop_reason"] == StopReason.MAX_TURNS):
        causes.append("most episodes run out of turns. Try a higher max_turns")
    if causes:
        return ". Also, ".join(causes)
    if len(set(rewards)) == 1:
        return f"every episode has the reward {rewards[0]:g}. Check the reward, or try easier tasks or partial credit"
    return "the episodes of each task all get one reward. Try a higher temperature or group_size, or a finer reward"
