"""Trajectories in a store. Each is one row; the images that a group shares are rows of their own."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentrl.images import FileInputs, ImageProcessing
from agentrl.messages import Task
from agentrl.store.archive import archive_logs
from agentrl.store.catalog import Catalog, read_episodes
from agentrl.store.cells import Cells, StoreError, Tags, bytes_cell, view
from agentrl.store.episode_row import BLOBS, EPISODE_FIELDS, EPISODES, PIXELS, SEGMENT_FIELDS, Episode, EpisodeRow
from agentrl.store.interface import Store
from agentrl.store.journal import Journals
from agentrl.store.json_codec import Encoder
from agentrl.store.repair import repair, warn_of
from agentrl.store.shard import Shard
from agentrl.store.tensors import cell_tensor, tensor_cell
from agentrl.trajectory import PER_TOKEN, Image, Segment, Trajectory

if TYPE_CHECKING:
    from torch import Tensor


class Episodes:
    def __init__(self, store: Store, images: ImageProcessing | None = None) -> None:
        """`images` turns stored files into pixels again. By default, it is what made those of the first episode."""
        self.store = store
        self.journals = Journals(store)
        self._image_cache = images
        # An episode that is being put relies on its group's shared rows, so they must not be retired meanwhile.
        self._retiring = asyncio.Lock()
        self._being_put: list[str] = []

    def __reduce__(self) -> Any:
        return Episodes, (self.store, self._image_cache)

    async def put(self, key: str, trajectory: Trajectory, task: Task, tags: Mapping[str, Any]) -> None:
        """Store an episode, in place of any under this key. Its row goes in last, so it is whole or absent."""
        if not isinstance(group := tags.get("group"), str):
            raise StoreError(f"an episode needs a string as its 'group' tag, not {group!r}")
        encoder = Encoder()
        row, images = EpisodeRow.of(trajectory, task, group, encoder)
        for image in images.values():
            if isinstance(image.inputs, FileInputs):
                self._image_cache = self._image_cache or image.inputs.cache
        shared = {
            PIXELS: {
                d: {name: tensor_cell(t) for name, t in images[d].inputs.items()} for d in row.shared_keys(PIXELS)
            },
            BLOBS: {digest: {"data": bytes_cell(data)} for digest, data in encoder.blobs.items()},
        }
        if not (images or encoder.blobs):
            await self.store.put_cells([key], [row.cells], partition=EPISODES, tags=[dict(tags)], mode="replace")
            return
        async with self._retiring:
            self._being_put.append(group)
        try:
            for partition, contents in shared.items():
                rows = {key: contents[digest] for digest, key in row.shared_keys(partition).items()}
                for new in rows.keys() - await self.store.tags(partition, rows):
                    await self.store.put_cells(
                        [new], [rows[new]], partition=partition, tags=[{"group": group}], mode="keep"
                    )
            await self._barrier()
            await self.store.put_cells([key], [row.cells], partition=EPISODES, tags=[dict(tags)], mode="replace")
        finally:
            self._being_put.remove(group)

    async def get(self, keys: Iterable[str]) -> list[Episode]:
        keys = list(keys)
        tags = await self.store.tags(EPISODES, keys)
        rows = await self._rows(keys, EPISODE_FIELDS)
        blobs = await self._blobs(rows)
        images = await self._images(rows, blobs)
        return [row.episode(key, tags.get(key, {}), images, blobs) for key, row in zip(keys, rows, strict=True)]

    async def find(self, key: str) -> Episode | None:
        """An episode, even if it was archived. That is slow: it reads through the archive's headers."""
        with suppress(StoreError):
            return (await self.get([key]))[0]
        folder = await self.store.call(0, Shard.folder)
        if folder is None:
            return None
        catalog = Catalog(folder)
        await asyncio.to_thread(list, catalog.update())
        found = catalog.episode(key)
        return found[0] if found else None

    async def archived(self, folder: Path) -> Iterator[Episode]:
        """The episodes that have left the store in `folder`, for a caller who will make the lost ones again.

        Damage to the archives is reported and cleared away."""
        for path in archive_logs(folder):
            warn_of(repair(path))
        live = await self.tags()
        return (episode for episode in read_episodes(folder) if episode.key not in live)

    async def segments(self, keys: Iterable[str]) -> list[list[Segment]]:
        """Tokens and pixels, without the text or the task."""
        rows = await self._rows(list(keys), SEGMENT_FIELDS)
        images = await self._images(rows, await self._blobs(rows, images_only=True))
        return [row.segments(images) for row in rows]

    async def put_column(self, keys: Iterable[str], name: str, values: Sequence[Tensor]) -> None:
        keys = list(keys)
        if name in EPISODE_FIELDS:
            raise StoreError(f"the column {name!r} belongs to the trajectory; choose another name")
        if len(values) != len(keys):
            raise StoreError(f"the column {name!r} has {len(values)} values for {len(keys)} episodes")
        await self.store.get_cells(keys, [], partition=EPISODES)  # a column must not create half an episode
        rows = [{name: tensor_cell(value, ragged=True)} for value in values]
        await self.store.put_cells(keys, rows, partition=EPISODES, tags=None)

    async def column(self, keys: Iterable[str], name: str) -> list[Tensor]:
        return [cell_tensor(row[name]) for row in await self.store.get_cells(list(keys), [name], partition=EPISODES)]

    async def tag(self, keys: Iterable[str], tags: Iterable[Mapping[str, Any]]) -> None:
        await self.store.tag(keys, [dict(each) for each in tags], partition=EPISODES)

    async def tags(self) -> dict[str, Tags]:
        return await self.store.tags(EPISODES)

    async def spill(self, keys: Iterable[str]) -> None:
        """Move episodes and their images from memory to the disk. They stay live, and read as before."""
        keys = list(keys)
        rows = await self._rows(keys, ["layout"])
        await self.store.spill(keys, partition=EPISODES)
        for partition in (PIXELS, BLOBS):
            shared = {key for row in rows for key in row.shared_keys(partition).values()}
            await self.store.spill(shared, partition=partition)

    async def archive(self, keys: Iterable[str]) -> None:
        async with self._retiring:
            await self._retire(list(keys), archive=True)

    async def delete(self, keys: Iterable[str]) -> None:
        async with self._retiring:
            await self._retire(list(keys), archive=False)

    async def drop_incomplete(self) -> None:
        """Delete the episodes of which damage to a log has left only a part, so that they are run again."""
        stored = await self.tags()
        keys = [key for key, tags in stored.items() if "group" in tags]
        shared = {partition: await self.store.tags(partition) for partition in (PIXELS, BLOBS)}
        whole = [
            key
            for key, row in zip(keys, await self._rows(keys, ["layout"]), strict=True)
            if all(name in shared[partition] for partition in shared for name in row.shared_keys(partition).values())
        ]
        await self.store.delete(stored.keys() - whole, partition=EPISODES)
        await self.journals.tags()  # so that the first episodes need not wait for them

    async def _retire(self, keys: list[str], archive: bool) -> None:
        """Archive or delete episodes, and a group's shared rows with its last episode.

        The shared rows are first tagged with their fate, so that a later call completes one that a crash cut short."""
        being_put = set(self._being_put)
        shared = {partition: await self.store.tags(partition) for partition in (PIXELS, BLOBS)}
        if any(shared.values()):
            groups = {tags["group"] for tags in (await self.store.tags(EPISODES, keys)).values()}
            for partition, rows in shared.items():
                marked = {key: tags for key, tags in rows.items() if tags["group"] in groups}
                for tags in marked.values():
                    tags["archive"] = archive or tags.get("archive", False)
                await self.store.tag(marked, list(marked.values()), partition=partition)
        await (self.store.archive if archive else self.store.delete)(keys, partition=EPISODES)
        if any(shared.values()):
            await self._barrier()
            live = being_put | {tags["group"] for tags in (await self.tags()).values()}
            for partition, rows in shared.items():
                fates = {key: tags.get("archive") for key, tags in rows.items() if tags["group"] not in live}
                await self.store.archive([key for key in fates if fates[key] is True], partition=partition)
                await self.store.delete([key for key in fates if fates[key] is False], partition=partition)

    async def _barrier(self) -> None:
        """Sync if there are several logs. Else a power loss could keep an episode, and lose its images in another."""
        if self.store.shards > 1:
            await self.store.sync()

    async def _rows(self, keys: list[str], fields: Iterable[str]) -> list[EpisodeRow]:
        # A row lacks the per-token fields that were declared after it was stored.
        rows = await self.store.get_cells(keys, fields, partition=EPISODES, optional=tuple(PER_TOKEN))
        return [EpisodeRow(cells) for cells in rows]

    async def _shared(self, rows: list[EpisodeRow], partition: str, images_only: bool = False) -> dict[str, Cells]:
        keys = {d: key for row in rows for d, key in row.shared_keys(partition, images_only=images_only).items()}
        return dict(zip(keys, await self.store.get_cells(list(keys.values()), None, partition=partition), strict=True))

    async def _blobs(self, rows: list[EpisodeRow], images_only: bool = False) -> dict[str, bytes]:
        found = await self._shared(rows, BLOBS, images_only)
        return {digest: bytes(view(cells["data"])) for digest, cells in found.items()}

    async def _images(self, rows: list[EpisodeRow], blobs: Mapping[str, bytes]) -> dict[str, Image]:
        images = {
            digest: Image(digest=digest, inputs={name: cell_tensor(cell) for name, cell in cells.items()})
            for digest, cells in (await self._shared(rows, PIXELS)).items()
        }
        cache = self._image_cache
        for row in rows:
            for digest, url in row.image_urls(blobs).items():
                images.setdefault(digest, Image(digest=digest, inputs=cache.inputs(url) if cache else {}, url=url))
        return images
