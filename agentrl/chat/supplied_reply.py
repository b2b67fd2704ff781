"""Spell a reply that is supplied, as in a demonstration, just as the model would have written it."""

from agentrl.chat import trials
from agentrl.chat.codec import SEAM
from agentrl.chat.normalise import without_reasoning
from agentrl.chat.probing import Closers, after_prompt
from agentrl.chat.reply_format import ReplyFormat
from agentrl.chat.template import Template
from agentrl.messages import Message, ToolSchema, text_of


def supplied_text(
    template: Template, closers: Closers, replies: ReplyFormat, messages: list[Message], tools: list[ToolSchema]
) -> tuple[str, str]:
    """The text of the last message, through its stop token, and the end of the prompt that it follows."""
    *history, reply = messages
    parser = replies.text_parser
    closer = replies.syntax.thought_close
    prompt = template.render(history, tools)
    if closer and not replies.syntax.answer_close.startswith(closer) and prompt.rstrip().endswith(closer):
        reply = without_reasoning(reply)  # The prompt has closed the thought.
    text = _spelling(template, history, reply, tools)
    if parser.opened_by(prompt) and closer not in text:  # The template opens a thought, but never shows one.
        reasoning = reply.get("reasoning_content") or parser.parse(text_of(reply), []).reasoning
        text = template.codec.escape(reasoning) + closer + text
    if not closers.stop_or_eos.search(text):  # The closer opens the next turn, so a final turn shows none.
        following = [{"role": "tool", "tool_call_id": c["id"], "content": "?"} for c in reply.get("tool_calls", ())]
        longer = template.attempt([trials.user(), reply, *(following or [trials.user()])], tools)
        text += "".join(closers.any.findall(longer)[-1:])
    end = closers.stop_or_eos.search(text)
    return text[: end.end()] if end else text, prompt[-8:].replace(SEAM, "")


def _spelling(template: Template, history: list[Message], reply: Message, tools: list[ToolSchema]) -> str:
    """The text that the template writes for a reply. If that rewrites the past, try a simpler past."""
    for past in (history, [without_reasoning(message) for message in history], [trials.user()]):
        prompt = template.render(past, tools)
        whole = template.render([*past, reply], tools, for_reply=False)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
    return after_prompt(prompt, whole)
