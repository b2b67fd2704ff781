"""Bringing archived episodes back into the store, so that the steps of a lost checkpoint can be trained again."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path

from agentrl.store import Store
from agentrl.store.archive import archive_logs
from agentrl.store.cells import Cells, Tags
from agentrl.store.episode import BLOBS, EPISODE_FIELDS, EPISODES, PIXELS, EpisodeRow
from agentrl.store.log import Record, load, records, verified


async def recall(store: Store, folder: Path, after: int) -> None:
    """Put back the episodes that the steps after this one took. `folder` is the store's."""
    live = await store.tags(EPISODES)

    def is_wanted(key: str, tags: Tags) -> bool:
        return (tags.get("taken") or 0) > after and key not in live

    episodes = {key: (cells, tags) for key, cells, tags in _archived(folder, EPISODES, is_wanted)}
    # Pictures go in first, as an episode must never be there without them.
    for partition in (PIXELS, BLOBS):
        needs = {key: EpisodeRow.stored(cells).shared_keys(partition).values() for key, (cells, _) in episodes.items()}
        needed = {name for names in needs.values() for name in names}
        for name, cells, tags in _archived(folder, partition, lambda name, _: name in needed):  # noqa: B023
            await store.put_cells([name], [cells], partition=partition, tags=[{"group": tags["group"]}], mode="keep")
        present = await store.tags(partition)
        episodes = {key: row for key, row in episodes.items() if all(name in present for name in needs[key])}
    await store.sync()
    while episodes:
        key, (cells, tags) = episodes.popitem()
        own = {name: cells[name] for name in EPISODE_FIELDS}  # the stages add their columns again
        await store.put_cells([key], [own], partition=EPISODES, tags=[tags], mode="replace")


def _archived(
    folder: Path, partition: str, is_wanted: Callable[[str, Tags], bool]
) -> Iterator[tuple[str, Cells, Tags]]:
    """The wanted rows that are whole, oldest first. Only their payloads are read."""
    for path in archive_logs(folder):
        with suppress(FileNotFoundError), FileIO(path) as file:
            for record in records(file):
                if not isinstance(record, Record) or record.header["partition"] != partition:
                    continue
                [key], [tags] = record.header["keys"], record.header["tags"]
                if is_wanted(key, tags) and isinstance(verified(file, record), Record):
                    yield key, load(record.change(file).rows[0]), tags
