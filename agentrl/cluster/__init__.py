"""Ray: connecting to it, supervising actors, shipping code to them, and placing them on GPUs."""

from agentrl.cluster.connection import ray_cluster

__all__ = ["ray_cluster"]
