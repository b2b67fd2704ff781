"""Small templates with the traits of families that trl does not ship. None has an entry anywhere in the package."""

import random

import pytest

from agentrl.chat import ChatFormat, plain_messages
from agentrl.sampling import Sampling
from tests.chat.kit import WEATHER, assert_exact, call, called, prompt, results, scripted, tokenizer_for, user
from tests.chat.test_round_trip import TOOLS, assert_damage_shows, assert_round_trips

NAME, JSON, ID = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}", "{{ c.id }}"
ENVELOPE = "{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}"
BARE = "{{ v if v is string else v | tojson }}"
NESTED = (
    "{% macro nest(v) %}{% if v is mapping %}{% for k, x in v.items() %}<|m|><{{ k }}>{{ nest(x) }}<|m|></{{ k }}>"
    "{% endfor %}{% elif v is sequence and v is not string %}{% for x in v %}<|m|><li>{{ nest(x) }}<|m|></li>"
    "{% endfor %}{% else %}" + BARE + "{% endif %}{% endmacro %}"
)
TYPE = "{{ 'string' if v is string else 'boolean' if v is boolean else 'number' if v is number else 'other' }}"


def each_argument(text, between=""):
    return "{% for k, v in c.function.arguments.items() %}" + text + _unless_last(between) + "{% endfor %}"


def each_call(text, start="", between="", end=""):
    calls = "{% for c in m.tool_calls %}" + text + _unless_last(between) + "{% endfor %}"
    return "{% if m.tool_calls %}" + start + calls + end + "{% endif %}"


def _unless_last(text):
    return "{% if not loop.last %}" + text + "{% endif %}"


def template(calls, thought=("<muse>", "</muse>"), answer="{{ m.content }}", top="{{ tools | tojson }}", opens=""):
    reasoning = "{% if m.reasoning_content %}" + "{{ m.reasoning_content }}".join(thought) + "{% endif %}"
    if opens:
        reasoning = "{{ m.reasoning_content }}".join(thought)
    source = (
        top + "{% for m in messages %}<|from|>{{ m.role }}\n{% if m.role == 'assistant' %}" + reasoning + answer + calls
        + "{% else %}{{ m.tool_call_id }}{{ m.content }}{% endif %}<|over|>{% endfor %}"
        "{% if add_generation_prompt %}<|from|>assistant\n" + opens + "{% endif %}"
    )  # fmt: skip
    return source.replace("\n", "{{ '\\n' }}")


NUMBERED = f"<|go|>functions.{NAME}:{{{{ loop.index0 }}}}<|with|>{JSON}<|gone|>"
FAMILIES = {
    "numbered ids, as Kimi K2": template(each_call(NUMBERED, "<|all|>", "", "<|none|>")),
    "the name only in the id": template(each_call(f"<|go|>{ID}<|with|>{JSON}<|gone|>", "<|all|>", "", "<|none|>")),
    "typed marks made of shared tokens, as Kimi K3": template(
        each_call(
            f'<|in|>use what="{NAME}" at="{{{{ loop.index }}}}"<|so|>'
            + each_argument(f'<|in|>arg of="{{{{ k }}}}" is="{TYPE}"<|so|>{BARE}<|out|>arg<|so|>')
            + "<|out|>use<|so|>",
            start="<|in|>uses<|so|>",
            end="<|out|>uses<|so|>",
        ),
        thought=("<|in|>mull<|so|>", "<|out|>mull<|so|>"),
        answer="<|in|>say<|so|>{{ m.content }}<|out|>say<|so|>",
        opens="<|in|>mull<|so|>",
    ),
    "Python's spelling within tags, as Seed-OSS": template(
        each_call(
            f"<s:use>\n<fn={NAME}>\n" + each_argument("<p={{ k }}>{{ v }}</p>\n") + "</fn>\n</s:use>", between="\n"
        )
    ),
    "JSON lines, as MiniMax M1": template(each_call(ENVELOPE + "\n", "<uses>\n", "", "</uses>")),
    "nested tags, as MiniMax M3": template(
        each_call(
            f'<|m|><use name="{NAME}">{{{{ nest(c.function.arguments) }}}}<|m|></use>\n',
            "<|m|><uses>\n",
            "",
            "<|m|></uses>",
        ),
        top=NESTED + "{{ tools | tojson }}",
    ),
    "tags with a suffix, as Hy3": template(
        each_call(
            f"<use:x>{NAME}<sep:x>\n" + each_argument(f"<k:x>{{{{ k }}}}</k:x>\n<v:x>{BARE}</v:x>\n") + "</use:x>\n",
            start="<uses:x>\n",
            end="</uses:x>",
        ),
        thought=("<think:x>", "</think:x>"),
    ),
    "the name as a key, as Apertus": template(
        each_call(f'{{"{NAME}": {JSON}}}'.replace('{"{{', "{{ '{' }}\"{{"), "<|go|>[", ", ", "]<|gone|>")
    ),
    "an id first and a header for each part, as Solar": template(
        each_call(f"<|go|>{ID}<|name|>{NAME}<|with|>{JSON}<|gone|>", "<|all|>"),
        thought=("<|mull|>", "<|part|><|from|>assistant\n"),
        answer="{% if m.content %}<|say|>{{ m.content }}{% endif %}",
    ),
    "bare JSON objects, as Llama 4": template(each_call(ENVELOPE)),
    "Python calls with every value in quotes, as Llama 4": template(
        each_call(NAME + "(" + each_argument('{{ k }}="{{ v }}"', ", ") + ")", "[", ", ", "]")
    ),
    "a list after a thought that the prompt opens, as Cohere2MoE": template(
        each_call(
            f'\n  {{{{ "{{" }}}}"n": "{{{{ loop.index0 }}}}", "tool": "{NAME}", "inputs": {JSON} }}',
            "<|ACT|>[",
            ",",
            "\n]<|ACTED|>",
        ),
        thought=("<|MULL|>", "<|MULLED|>"),
        answer="{% if not m.tool_calls %}<|SAY|>{{ m.content }}<|SAID|>{% endif %}",
        opens="<|MULL|>",
    ),
    "a word before answers, as Hunyuan-A13B": template(
        each_call(ENVELOPE, "<uses>[", ", ", "]</uses>"), answer="{{ '答:' if not m.tool_calls }}{{ m.content }}"
    ),
    "two opening tokens, as InternLM2": template(each_call(f"<|act|><|addon|>\n{ENVELOPE}<|acted|>")),
    "renders only with tools": template(
        each_call(f"<use>{ENVELOPE}</use>"), top="{% for tool in tools %}{{ tool | tojson }}{% endfor %}"
    ),
    "needs a thinking field": template(
        each_call(f"<use>{ENVELOPE}</use>"),
        answer="{{ raise_exception('no thought') if m.reasoning_content is not defined }}{{ m.content }}",
    ),
    "OpenAI's own form": template(
        each_call(
            "<use>{{ {'id': c.id, 'function': "
            "{'name': c.function.name, 'arguments': c.function.arguments | tojson}} | tojson }}</use>"
        )
    ),
    "JSON values within tags": template(
        each_call(f"<use><what>{NAME}</what>" + each_argument("<{{ k }}>{{ v | tojson }}</{{ k }}>") + "</use>")
    ),
    "escaped as HTML": template(
        each_call(
            f'<use fn="{NAME}">'
            + each_argument('<a n="{{ k }}">{{ (v if v is string else v | tojson) | forceescape }}</a>')
            + "</use>"
        )
    ),
    "square brackets": template(
        each_call(f"[use:{NAME}]\n" + each_argument("[arg:{{ k }}]" + BARE + "[/arg]\n") + "[/use]"),
        thought=("[mull]", "[/mull]"),
    ),
    "no tags at all": template(each_call(f"@@USE {NAME} {JSON} @@END\n"), thought=("@@MULL\n", "\n@@DONE\n")),
    "no closers": template(each_call(f"<|c|>{NAME}" + each_argument("<|k|>{{ k }}<|v|>" + BARE) + "<|e|>")),
    "no end": template(each_call(f"### Use: {NAME}\n" + each_argument("- {{ k }}: {{ v | tojson }}\n"))),
    "names as tags": template(
        each_call(f"<{NAME}>\n" + each_argument("<{{ k }}>" + BARE + "</{{ k }}>\n") + f"</{NAME}>\n")
    ),
    "attributes": template(each_call(f"<use:{NAME}" + each_argument(" {{ k }}={{ v | tojson }}") + "/>")),
    "words and a fence": template(each_call(f"\nAction: {NAME}\nAction Input:\n```json\n{JSON}\n```")),
    "a wrapper only if there are arguments": template(
        each_call(
            f"<use>{NAME}{{% if c.function.arguments %}}<args>"
            + each_argument(f"<k>{{{{ k }}}}</k><v>{BARE}</v>")
            + "</args>{% endif %}</use>"
        )
    ),
}


@pytest.mark.parametrize("calls", [(ENVELOPE, "[mark11][", ", ", "][mark12]"), (f"[mark11]{ENVELOPE}[mark12]",)])
def test_numbered_tags_are_not_taken_for_a_count_of_the_calls(calls):
    syntax = ChatFormat(tokenizer_for(template(each_call(*calls)))).call_syntax
    assert (syntax.start + syntax.head).startswith("[mark11]")


def spelling(chat):
    def spell(reply):
        ids = chat.encode_reply([user("Hi")], plain_messages([reply])[0], TOOLS)
        return chat.decode_reply(ids, stopped=True).text

    return spell


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_family_is_found_and_an_episode_is_one_segment(name):
    chat = ChatFormat(tokenizer_for(FAMILIES[name]))
    chat.check([WEATHER])
    arguments = [{"city": "1984", "days": 3, "tags": ["a\nb"]}, {}]
    session, messages = scripted(chat, sampling=Sampling(max_new_tokens=999)), [user("Hi")]
    calls = {"role": "assistant", "content": "", "tool_calls": [call(a, f"id{i}") for i, a in enumerate(arguments)]}
    for reply in (calls | {"reasoning_content": "Hm."}, calls, {"role": "assistant", "content": "Sun."}):
        session.engine.replies.append(chat.encode_reply([user("Hi")], plain_messages([reply])[0], [WEATHER]))
        read = await session.complete(messages, [WEATHER])
        assert (read.message["content"], read.malformed) == (reply["content"], [])
        assert read.message.get("reasoning_content") == reply.get("reasoning_content")
        assert called(read.message) == [("weather", each) for each in arguments if "tool_calls" in reply]
        messages += [read.message, *(results(read.message, "Wet", "Dry") if "tool_calls" in reply else [])]
    assert len(session.trajectory().segments) == 1
    assert_exact(session)
    assert chat.prompt_length([user("Hi")])  # Without tools too.


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_random_replies_of_a_family(name):
    chat, rng = ChatFormat(tokenizer_for(FAMILIES[name])), random.Random(0)
    assert_round_trips(chat, spelling(chat), rng, rounds=30)
    assert_damage_shows(chat, spelling(chat), rng, rounds=2)


async def test_a_result_quotes_an_id_that_names_its_tool():
    chat = ChatFormat(tokenizer_for(FAMILIES["the name only in the id"]))
    session = scripted(chat, "<|all|><|go|>functions.weather:7<|with|>{}<|gone|><|none|><|over|>", "<|over|>")
    given = {"role": "assistant", "content": "", "tool_calls": [call({}, "foreign")]}
    messages = [user("Hi"), given, *results(given, "Wet")]
    reply = await session.chat(messages, [WEATHER])
    await session.chat([*messages, reply, *results(reply, "Dry")], [WEATHER])
    assert "functions.weather:0Wet" in prompt(session) and "functions.weather:7Dry" in prompt(session)
