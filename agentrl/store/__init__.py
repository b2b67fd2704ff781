"""A durable key-value store for trajectories, in one process or sharded over Ray. See docs/store.md."""

from agentrl.store.catalog import read_episodes
from agentrl.store.cells import StoreError
from agentrl.store.consumer import Consumer, KeyBatch
from agentrl.store.episode_row import Episode
from agentrl.store.episode_store import Episodes
from agentrl.store.export import export_episodes
from agentrl.store.interface import RETENTION, Stats, Store
from agentrl.store.local_store import LocalStore
from agentrl.store.sharded_store import ShardedStore

__all__ = [
    "RETENTION",
    "Consumer",
    "Episode",
    "Episodes",
    "KeyBatch",
    "LocalStore",
    "ShardedStore",
    "Stats",
    "Store",
    "StoreError",
    "export_episodes",
    "read_episodes",
]
