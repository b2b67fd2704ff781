"""A durable key-value store for trajectories, in one process or sharded over Ray. See docs/store.md."""

from agentrl.store.cells import StoreError
from agentrl.store.episode import Episode
from agentrl.store.episodes import Episodes, read_episodes
from agentrl.store.export import export_episodes
from agentrl.store.local import LocalStore
from agentrl.store.store import RETENTION, Stats, Store

__all__ = [
    "RETENTION",
    "Episode",
    "Episodes",
    "LocalStore",
    "Stats",
    "Store",
    "StoreError",
    "export_episodes",
    "read_episodes",
]
