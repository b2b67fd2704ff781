"""Each token is kept once, and each image once, as its file: in a session, in the store and in a trainer's batch."""

import base64
import copy
import pickle
import random
import tracemalloc
from dataclasses import asdict, replace

import numpy as np
import PIL.Image
import pytest
import torch

from agentrl import Session
from agentrl.chat import ChatFormat
from agentrl.engines.protocol import Generation
from agentrl.rollouts.summary import summary_of
from agentrl.store import Episodes, LocalStore, read_episodes
from agentrl.trainers.stored_batch import BatchRow, StoredBatch
from agentrl.trajectory import Routes, Token
from tests.chat.kit import chat_format, user
from tests.chat.test_images import png, qwen_vl, url_part
from tests.store.samples import disk_use

GROUP = {"group": "g"}


class Thinker:
    """Reasons before each answer, so that Qwen3's template forks at each user turn. Its experts follow the prefix."""

    def __init__(self, chat, routed=False):
        self.chat, self.routed, self.sequences = chat, routed, []

    async def generate(self, request, on_token=None):
        text = f"<think>\nHm, {len(request.prompt)}.\n</think>\n\nIt is {request.prompt[-9]}.<|im_end|>"
        tokens = [Token(each, -0.5, 3) for each in self.chat.tokenizer.encode(text, add_special_tokens=False)]
        if self.routed:
            self.sequences.append(ids := [*request.prompt, *(token.id for token in tokens)])
            routes = Routes(request.routes_from, tuple(experts_of(ids)[request.routes_from : -1]))
            tokens[-1] = tokens[-1]._replace(routes=routes)
        return Generation(tokens=tokens, finish="stop")


def experts_of(ids):
    return [b"%d" % each for each in np.cumsum(ids)]


async def forking(turns):
    chat = chat_format("qwen3")
    session = Session(Thinker(chat), chat)
    messages = []
    for turn in range(turns):
        messages.append(user(f"Question {turn}: " + "and so on " * 10))
        messages.append(await session.chat(messages))
    return session


async def test_ten_times_the_turns_take_at_most_twelve_times_the_bytes_and_memory():
    async def cost(turns):
        async with await LocalStore.open() as store:
            episodes = Episodes(store)
            tracemalloc.start()
            session = await forking(turns)
            trajectory = session.trajectory()
            tokens = summary_of(trajectory, "g", "")["sampled_tokens"]
            await episodes.put("a", trajectory, {}, GROUP)
            batch = await StoredBatch(rows=[BatchRow(key="a", tokens=tokens)], episodes=episodes).read()
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert len(batch.segments) == turns and len(batch.columns["sampler_logprobs"]) == tokens
            return (await store.stats()).bytes, peak

    await cost(18)  # the template's trials
    short, long = await cost(6), await cost(60)
    assert long[0] <= 12 * short[0] and long[1] <= 12 * short[1]


@pytest.mark.parametrize("seed", range(6))
async def test_segments_hold_what_the_engine_saw_however_the_history_branches(seed):
    rng = random.Random(seed)
    chat = chat_format(rng.choice(["qwen3", "qwen2_5"]))
    engine = Thinker(chat, routed=True)
    session = Session(engine, chat)
    histories, kept = [[]], []
    for turn in range(12):
        history = rng.choice(histories[-3:] + histories)
        history = history[2:] if rng.random() < 0.15 else history
        role = "tool" if history and rng.random() < 0.4 else "user"
        asked = [*history, {"role": role, "content": f"Say {rng.randrange(2)}."}]
        keep = rng.random() < 0.8
        reply = await session.complete(asked, keep=keep)
        if keep:
            histories.append([*asked, reply.message])
            kept.append(turn)
    async with await LocalStore.open() as store:
        episodes = Episodes(store)
        await episodes.put("folded", session.trajectory(), {}, GROUP)
        spelled = replace(session.trajectory(), segments=[replace(each) for each in session.trajectory().segments])
        await episodes.put("spelled", spelled, {}, GROUP)
        stored = [each.trajectory for each in await episodes.get(["folded", "spelled"])]
    for trajectory in [*stored, pickle.loads(pickle.dumps(session.trajectory())), copy.deepcopy(session.trajectory())]:
        assert [each.sampled("ids") for each in trajectory.segments] == [s.sampled("ids") for s in spelled.segments]
        assert asdict(trajectory) == asdict(spelled)
    sequences = [spelled.segments[turn.segment].ids[: turn.end] for turn in spelled.turns]
    assert all(each in engine.sequences for each in sequences) and len(sequences) >= len(kept)
    assert sum(sum(each.mask) for each in spelled.segments) == sum(turn.end - turn.start for turn in spelled.turns)
    for segment in spelled.segments:
        assert segment.experts[:-1] == experts_of(segment.ids)[:-1]
        assert segment.versions == [3 if sampled else -1 for sampled in segment.mask]


async def test_a_change_to_one_segment_is_stored_and_reaches_no_other():
    trajectory = (await forking(3)).trajectory()
    trajectory.segments[1].ids[0] = 77
    async with await LocalStore.open() as store:
        await Episodes(store).put("a", trajectory, {}, GROUP)
        [segments] = await Episodes(store).segments(["a"])
    assert [each.ids[0] == 77 for each in segments] == [False, True, False]


async def test_a_screenshot_costs_its_file_and_the_trainer_gets_its_pixels(tmp_path):
    processor = qwen_vl("qwen2_5_vl")
    chat = ChatFormat(processor)
    shots = [PIL.Image.effect_noise((512, 512), 20 + at).convert("RGB") for at in range(3)]
    files = [png(shot) for shot in shots]
    session = Session(Thinker(chat), chat)
    for shown in ([0], [0, 1], [0, 2]):  # the last two differ only in an image
        await session.chat([{"role": "user", "content": [url_part(files[at]) for at in shown]}])
    async with await LocalStore.open(tmp_path) as store:
        await Episodes(store).put("a", session.trajectory(), {"image": shots[0]}, GROUP)
    assert disk_use(tmp_path) < 1.2 * sum(map(len, files))
    async with await LocalStore.open(tmp_path) as store:
        [segments] = await Episodes(store, pickle.loads(pickle.dumps(chat.images))).segments(["a"])
    for segment, shown in zip(segments, ([0], [0, 1], [0, 2]), strict=True):
        for placed, at in zip(segment.images, shown, strict=True):
            expected = processor.image_processor(shots[at], return_tensors="pt")["pixel_values"]
            assert torch.equal(placed.image.inputs["pixel_values"], expected)
    [episode] = read_episodes(tmp_path)
    assert episode.task["image"].tobytes() == shots[0].tobytes()
    assert base64.b64encode(files[2]).decode() in episode.trajectory.messages[0]["content"][1]["image_url"]["url"]


async def test_spilled_episodes_leave_memory_and_still_read_and_archive(tmp_path):
    trajectory = (await forking(3)).trajectory()
    async with await LocalStore.open(tmp_path) as store:
        episodes = Episodes(store)
        tracemalloc.start()
        for step in range(10):
            await episodes.put(str(step), trajectory, {"data": bytes([step]) * 2**20}, {"group": str(step)})
            await episodes.spill([str(step)])
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert held < 2 * 2**20
        await episodes.archive(["0"])
        await store.compact()
        [episode] = await episodes.get(["4"])
    assert (episode.trajectory, episode.task["data"]) == (trajectory, b"\4" * 2**20)
    assert len(list(read_episodes(tmp_path))) == 10
