import asyncio
import copy
import json
import math
import pickle
import random

import pytest

from agentrl.engines.protocol import Generation, Token
from agentrl.errors import ConfigError, EngineError, TaskError
from agentrl.rollouts.context_limit import ContextFull, PromptTooLong
from agentrl.rollouts.session import Session
from agentrl.sampling import Sampling
from agentrl.testing import ScriptedEngine
from agentrl.trajectory import StopReason
from tests.chat.kit import (
    WEATHER,
    assert_exact,
    called,
    chat_format,
    hermes,
    prompt,
    results,
    runs,
    scripted,
    trained,
    user,
)

END = "<|im_end|>"
HI = [user("Hi")]


async def converse(session, *questions):
    messages = []
    for question in questions:
        messages.append(user(question))
        messages.append(await session.chat(messages))
    return messages


async def test_a_word_spelled_letter_by_letter_keeps_its_ids():
    chat = chat_format("smollm2-real")
    encode = chat.tokenizer.encode
    spelled = [token for letter in "Checking" for token in encode(letter)]
    first = spelled + encode('\nCALL weather {"city":"Rome"}' + END)
    assert first != encode(chat.tokenizer.decode(first))
    session = scripted(chat, first, "Sunny" + END)

    reply = await session.chat(HI, [WEATHER])
    await session.chat([*HI, reply, *results(reply, "sun")], [WEATHER])

    before, after = (list(request.prompt) for request in session.engine.requests)
    assert after == before + first + encode(f"\n<|im_start|>user\nRESULT sun{END}\n<|im_start|>assistant\n")
    (segment,) = session.trajectory().segments
    assert runs(segment, 1) == [first, encode("Sunny" + END)]
    assert session.trajectory().final_answer == "Sunny"


async def test_the_newline_after_the_end_token_appears_once_with_mask_0():
    session = scripted("qwen2_5", "One" + END, "Two" + END)
    await converse(session, "a", "b")
    given = runs(session.trajectory().segments[0], 0)[1]
    assert session.chat_format.tokenizer.decode(given) == f"\n<|im_start|>user\nb{END}\n<|im_start|>assistant\n"


async def test_a_second_stop_id_exactly_at_the_cap_is_trained_and_not_truncated():
    session = scripted("qwen2_5", "One</s>", "Two</s>", sampling=Sampling(max_new_tokens=4))
    messages = await converse(session, "a", "b")
    assert messages[1]["content"] == "One"
    assert trained(session) == [["One</s>", "Two</s>"]]
    assert "One</s>\n<|im_start|>user\nb" in prompt(session)
    assert session.trajectory().stop_reason == StopReason.DONE


async def test_a_cut_reply_is_closed_by_the_template_with_mask_0():
    session = scripted("qwen2_5", "Long answer" + END, "Again" + END, sampling=Sampling(max_new_tokens=4))
    await converse(session, "a", "b")
    assert trained(session) == [["Long", "Agai"]]
    assert f"Long{END}\n<|im_start|>user\nb" in prompt(session)
    assert session.trajectory().stop_reason == StopReason.MAX_NEW_TOKENS


async def test_a_stop_token_that_opens_the_wrong_turn_does_not_hide_the_right_one():
    session = scripted("glm4moe", "One<|observation|>", "Two<|user|>")
    await converse(session, "a", "b")
    assert "One<|observation|><|user|>\nb" in prompt(session)


async def test_the_limit_is_measured_with_the_schemas():
    chat = chat_format("smollm2-real")
    bare, full = chat.prompt_length(HI), chat.prompt_length(HI, [WEATHER])
    assert bare < 64 < full
    session = scripted(chat, "word " * 100, max_tokens=64)
    with pytest.raises(PromptTooLong, match=f"{full} tokens"):
        await session.chat(HI, [WEATHER])
    assert not session.engine.requests

    reply = await session.complete(HI)
    assert (reply.prompt_tokens, reply.finish, len(session.trajectory().segments[0].ids)) == (bare, "length", 64)
    before = session.trajectory()
    with pytest.raises(ContextFull):
        await session.chat([*HI, reply.message, user("More")])
    assert session.trajectory() == before


async def test_logprobs_versions_and_temperatures_follow_their_tokens():
    class Engine:
        async def generate(self, request, on_token=None):
            return Generation(tokens=[Token(40, -0.5, 3), Token(41, -0.25, 4)], finish="length")

    session = Session(Engine(), chat_format("qwen2_5"), sampling=Sampling(temperature=0.5))
    await session.chat(HI)
    (segment,) = session.trajectory().segments
    assert (segment.logprobs[-3:], segment.versions[-3:]) == ([0.0, -0.5, -0.25], [-1, 3, 4])
    assert segment.temperatures[-3:] == [1.0, 0.5, 0.5]


async def test_each_turn_has_its_own_seed_which_the_episode_seed_decides():
    async def seeds(seed):
        session = scripted("qwen2_5", END, END, sampling=Sampling(seed=seed))
        await converse(session, "a", "b")
        return [request.sampling.seed for request in session.engine.requests]

    assert await seeds(0) == await seeds(0)
    assert len({*await seeds(0), *await seeds(1)}) == 4
    assert await seeds(None) == [None, None]


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_6"])
async def test_reasoning_is_dropped_as_the_template_says_unless_kept(name, keep):
    opener = "<think>\n" if name == "qwen3" else ""
    first, second = f"{opener}Hmm.\n</think>\n\nOne{END}", f"{opener}So.\n</think>\n\nTwo{END}"
    session = scripted(chat_format(name, keep_reasoning=keep), first, second)
    messages = await converse(session, "a", "The whole observation")

    assert messages[1] == {"role": "assistant", "content": "One", "reasoning_content": "Hmm."}
    assert f"<|im_start|>user\nThe whole observation{END}" in prompt(session)
    assert ("Hmm." in prompt(session)) == keep
    assert trained(session) == ([[first, second]] if keep else [[first], [second]])
    assert session.counters["forks"] == session.trajectory().counters.get("forks", 0) == (not keep)
    assert bool(session.chat_format.forks()) != keep
    assert_exact(session)


async def test_kept_reasoning_does_not_repeat_a_tool_list_that_the_template_moves():
    session = scripted(chat_format("mistral_nemo", keep_reasoning=True), "One</s>", "Two</s>")
    reply = await session.chat(HI, [WEATHER])
    await session.chat([*HI, reply, user("More")], [WEATHER])
    assert prompt(session).count("[AVAILABLE_TOOLS]") == 1


def as_another_client_would(messages, turn):
    messages = copy.deepcopy(messages)
    renamed = {}
    for message in messages:
        message.pop("reasoning_content", None)
        if message["role"] == "user":
            message["content"] = [{"type": "text", "text": message["content"]}]
        if message["role"] == "tool":
            message["tool_call_id"] = renamed[message["tool_call_id"]]
            del message["name"]
        for call in message.get("tool_calls", ()):
            renamed[call["id"]] = call["id"] = f"toolu_{turn}_{len(renamed)}"
            call["function"]["arguments"] = json.dumps(
                json.loads(call["function"]["arguments"]), sort_keys=True, indent=1
            )
            message.update(content=None, refusal=None)
    return messages


async def test_a_client_that_respells_everything_gets_the_same_tokens():
    both = hermes(days=2, city="Aé") + "\n" + hermes(city="B")
    script = [f"<think>\nHmm.\n</think>\n\n{both}{END}", hermes(city="C") + END, "Done" + END]
    segments = []
    for respell in (lambda messages, turn: messages, as_another_client_would):
        session, messages = scripted("qwen3", *script), list(HI)
        for turn in range(3):
            reply = await session.chat(respell(messages, turn), [WEATHER])
            messages += [reply, *(results(reply, *(a["city"] for _, a in called(reply))) if turn < 2 else ())]
        segments.append(session.trajectory().segments)
    assert segments[0] == segments[1]
    assert trained(session) == [script]


async def test_results_are_rendered_together_in_call_order():
    session = scripted("qwen2_5", hermes(city="A") + "\n" + hermes(city="B") + END, END)
    reply = await session.chat(HI, [WEATHER])
    await session.chat([*HI, reply, *reversed(results(reply, "first", "second"))], [WEATHER])
    assert prompt(session).endswith(
        "<|im_start|>user\n<tool_response>\nfirst\n</tool_response>\n<tool_response>\nsecond\n</tool_response>"
        f"{END}\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("edited", [0, 1])
async def test_a_message_edited_in_place_is_seen(edited):
    session = scripted("qwen2_5", "One" + END, "Two" + END)
    messages = await converse(session, "a")
    before = copy.deepcopy(session.trajectory())
    messages[edited]["content"] = "Edited"
    assert session.trajectory() == before
    await session.chat([*messages, user("b")])
    assert "Edited" in prompt(session)
    assert trained(session) == [["One" + END], ["Two" + END]]
    assert_exact(session)


async def test_other_tools_start_a_new_segment():
    session = scripted("qwen2_5", "One" + END, "Two" + END)
    await session.chat([*await converse(session, "a"), user("b")], [WEATHER])
    assert "Forecast" in prompt(session)
    assert session.counters["forks"] == 1


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("used", [0, 1, 2])
async def test_of_drafts_only_the_reply_that_was_used_is_kept(used, compact):
    script = [f"Try {i}{END}" for i in range(3)]
    session = scripted("qwen2_5", *script, "Next" + END)
    replies = [reply.message for reply in await asyncio.gather(*(session.complete(HI, keep=False) for _ in script))]
    assert trained(session) == []

    await session.chat([user("In short") if compact else HI[0], dict(replies[used]), user("b")])
    assert trained(session) == ([[script[used]], ["Next" + END]] if compact else [[script[used], "Next" + END]])
    assert session.counters["discarded_replies"] == 2
    assert_exact(session)


async def test_a_huge_observation_is_refused_without_being_encoded(monkeypatch):
    session = scripted("qwen2_5", "Go" + END, max_tokens=8192)
    reply = await session.chat(HI)
    encoded, encode = [], session.chat_format.codec._encode
    monkeypatch.setattr(session.chat_format.codec, "_encode", lambda text: encoded.append(len(text)) or encode(text))
    with pytest.raises(ContextFull):
        await session.chat([*HI, reply, user("some log line\n" * 360_000)])
    assert sum(encoded) < 100_000


async def test_every_vote_of_an_agent_is_trained_on():
    script = [f"Vote {i}{END}" for i in range(3)]
    session = scripted("qwen2_5", *script, "Next" + END)
    votes = await asyncio.gather(*(session.chat(HI) for _ in script))
    assert trained(session) == [[text] for text in script]
    await session.chat([*HI, votes[1], user("b")])
    assert trained(session) == [[script[0]], [script[1], "Next" + END], [script[2]]]
    assert_exact(session)


async def test_equal_replies_with_other_ids_are_told_apart():
    chat = chat_format("smollm2-real")
    whole, spelled = chat.tokenizer.encode("Hello" + END), [*map(chat.tokenizer.convert_tokens_to_ids, [*"Hello", END])]
    session = scripted(chat, spelled, whole, END)
    first, second = await session.chat(HI), await session.chat(HI)
    assert first == second
    await session.chat([*HI, first, user("b")])
    assert runs(session.trajectory().segments[0], 1)[0] == spelled


async def test_the_final_history_says_which_reply_was_used():
    session = scripted("qwen2_5", "One" + END, "Two" + END)
    first, _ = [(await session.complete(HI, keep=False)).message for _ in range(2)]
    session.finish(StopReason.MAX_TURNS, [*HI, first, user("Bye")])
    session.finish(StopReason.ERROR, error="broke")
    trajectory = session.trajectory()
    assert trained(session) == [["One" + END]]
    assert (trajectory.messages, trajectory.stop_reason, trajectory.error) == (
        [*HI, first, user("Bye")],
        "error",
        "broke",
    )


async def test_rewarded_replies_to_one_prompt_are_all_kept():
    session = scripted("qwen2_5", "One" + END, "Two" + END)
    with pytest.raises(ConfigError, match="replied 0 times"):
        session.reward_turn(1)
    first, _ = await session.complete(HI), await session.complete(HI)
    assert session.trajectory().reward is None
    session.reward_turn(0.0, first.turn)
    session.reward_turn(0.5)
    session.reward_turn(0.25)
    trajectory = session.trajectory()
    assert trained(session) == [["One" + END], ["Two" + END]]
    assert ([turn.reward for turn in trajectory.turns], trajectory.reward) == ([0.0, 0.75], 0.75)
    session.reward_turn(math.inf)
    assert session.trajectory().reward is None


async def test_a_cancelled_or_failed_call_records_nothing():
    session = scripted("qwen2_5", "Lost" + END, "One" + END)
    task = asyncio.create_task(session.chat(HI))
    await asyncio.sleep(0)
    assert session.engine.requests
    task.cancel()
    await asyncio.wait([task])
    empty = session.trajectory()
    assert (empty.segments, empty.num_turns, empty.final_answer, empty.reward) == ([], 0, None, None)

    reply = await session.chat(HI)
    with pytest.raises(EngineError, match="2 replies"):
        await session.chat([*HI, reply, user("b")])
    assert trained(session) == [["One" + END]]


@pytest.mark.parametrize("seed", range(8))
async def test_concurrent_branching_and_compaction_stay_exact(seed):
    rng = random.Random(seed)
    session = scripted("qwen2_5", *(f"Reply {i}{END}" for i in range(48)))
    histories, asked = [[]], []

    async def ask(number):
        messages = copy.deepcopy(rng.choice(histories[-6:]))[rng.choice([0, 0, 0, 2]) :]
        messages.append(user(f"Question {number}"))
        asked.append(messages)
        histories.append([*messages, await session.chat(messages)])

    for wave in range(16):
        await asyncio.gather(*(ask(3 * wave + i) for i in range(3)))

    render = session.chat_format.tokenizer.apply_chat_template
    for turn, messages in enumerate(asked):
        assert prompt(session, turn) == render(messages, add_generation_prompt=True, tokenize=False)
    assert_exact(session)
    trajectory = session.trajectory()
    assert trajectory.num_turns == 48
    assert trajectory.counters["forks"] == len(trajectory.segments) - 1


async def test_a_stop_string_ends_the_reply_and_is_never_streamed():
    session, deltas = scripted("qwen2_5", "Act: Obs go Observation: made up" + END, END), []
    reply = await session.complete(HI, stop=["Observation:", "zzz"], on_delta=lambda kind, text: deltas.append(text))
    assert (reply.message["content"], reply.finish, reply.stop_string) == ("Act: Obs go", "stop", "Observation:")
    assert "".join(deltas) == "Act: Obs go" and len(deltas) > 4
    await session.chat([*HI, reply.message, user("b")])
    assert trained(session) == [["Act: Obs go Observation:", END]]
    assert f"Observation:{END}\n<|im_start|>user\nb" in prompt(session)


async def test_a_reply_cut_inside_a_character_shows_no_half_of_it():
    session, deltas = scripted("qwen2_5", "é😀" + END, sampling=Sampling(max_new_tokens=4)), []
    reply = await session.complete(HI, on_delta=lambda kind, text: deltas.append(text))
    assert deltas == [reply.message["content"]] == ["é"]


async def test_a_forced_call_is_sampled_whole_under_a_grammar_and_the_episode_goes_on_from_it():
    call = hermes(city="A") + END
    session = scripted("qwen2_5", call, END)
    reply = (await session.complete(HI, [WEATHER], tool_choice="required")).message
    assert prompt(session).endswith("<|im_start|>assistant\n")
    assert (reply["content"], called(reply)) == ("", [("weather", {"city": "A"})])
    await session.chat([*HI, reply, *results(reply, "sun")], [WEATHER])
    assert [bool(request.grammar) for request in session.engine.requests] == [True, False]
    assert trained(session) == [[call, END]]


async def test_tool_choice_none_and_choices_that_cannot_be_met():
    session = scripted("qwen2_5", hermes(city="A") + END)
    assert "tool_calls" not in (await session.complete(HI, [WEATHER], tool_choice="none")).message
    assert "Forecast" not in prompt(session)
    with pytest.raises(ConfigError, match="missing"):
        await session.complete(HI, [WEATHER], tool_choice={"function": {"name": "missing"}})


@pytest.mark.parametrize(
    "messages",
    [
        [],
        ["Hi"],
        [{"role": "wizard", "content": "Hi"}],
        [user(5)],
        [user([{"type": "audio"}])],
        [*HI, {"role": "assistant", "tool_calls": [{"function": {}}]}],
    ],
)
async def test_bad_messages_fail_their_task_and_can_still_be_finished(messages):
    session = scripted("qwen2_5")
    with pytest.raises(TaskError):
        await session.chat(messages)
    session.finish(StopReason.ERROR, messages)
    assert session.trajectory().messages in ([], HI)


async def test_the_scripted_engine_and_the_format_survive_pickling():
    chat = chat_format("qwen3", keep_reasoning=True)
    chat.check([WEATHER])
    engine, chat = pickle.loads(pickle.dumps((ScriptedEngine([chat.tokenizer.encode("One" + END)]), chat)))
    assert (await Session(engine, chat).chat(HI))["content"] == "One"
    assert chat.forks() == []


async def test_a_script_can_be_a_function_of_the_request():
    chat = chat_format("qwen2_5")
    engine = ScriptedEngine(lambda request: chat.tokenizer.encode(f"{len(request.prompt)}{END}"))
    assert (await Session(engine, chat).chat(HI))["content"] == str(chat.prompt_length(HI))


def test_only_a_served_session_has_a_base_url():
    session = scripted("qwen2_5")
    with pytest.raises(ConfigError, match="not served"):
        _ = session.base_url
    session.publish = lambda seat: "http://127.0.0.1:1/v1"
    assert session.base_url == "http://127.0.0.1:1/v1"
