"""Reward functions, and how several of them make one score."""

from agentrl.rewards.answers import exact_match, reference_answer
from agentrl.rewards.judge import Judge
from agentrl.rewards.maths import MathMatch, math_match
from agentrl.rewards.reward import Reward
from agentrl.rewards.scoring import Rewards, Score

__all__ = ["Judge", "MathMatch", "Reward", "Rewards", "Score", "exact_match", "math_match", "reference_answer"]
