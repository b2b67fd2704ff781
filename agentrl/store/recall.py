"""Bringing archived episodes back into the store, so that the steps of a lost checkpoint can be trained again."""

from pathlib import Path

from agentrl.store.catalog import Catalog
from agentrl.store.episode_row import BLOBS, EPISODE_FIELDS, EPISODES, PIXELS, EpisodeRow
from agentrl.store.interface import Store


async def recall(store: Store, folder: Path, after: int) -> None:
    """Put back the whole episodes that the steps after this one took. `folder` is the store's."""
    live = await store.tags(EPISODES)
    catalog = Catalog(folder)
    list(catalog.update())
    taken = (entry for entry in catalog.entries.values() if (entry.tags.get("taken") or 0) > after)
    episodes = {entry.key: row for entry in taken if entry.key not in live and (row := catalog.row(entry))}
    # Images and blobs go in first, as an episode must never be there without them.
    for partition in (PIXELS, BLOBS):
        needs = {key: EpisodeRow(row.cells).shared_keys(partition).values() for key, row in episodes.items()}
        for name in {name for names in needs.values() for name in names}:
            if shared := catalog.shared_row(partition, name):
                tags = {"group": shared.tags["group"]}
                await store.put_cells([name], [shared.cells], partition=partition, tags=[tags], mode="keep")
        present = await store.tags(partition)
        episodes = {key: row for key, row in episodes.items() if all(name in present for name in needs[key])}
    await store.sync()
    for key, row in episodes.items():
        own = {name: cell for name, cell in row.cells.items() if name in EPISODE_FIELDS}  # columns are computed again
        await store.put_cells([key], [own], partition=EPISODES, tags=[row.tags], mode="replace")
