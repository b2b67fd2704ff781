"""Find how a template rewrites the end of an earlier prompt, without rendering all of a long history again."""

from dataclasses import dataclass, field
from typing import NamedTuple

from agentrl.chat import trials
from agentrl.chat.codec import common_start
from agentrl.chat.normalise import image_urls
from agentrl.chat.recency import SHORT_HISTORY, RecencyTrials, recent
from agentrl.chat.template import Template
from agentrl.chat.trials import ARGUMENT, TOOLS
from agentrl.messages import Message, ToolSchema


class Rewrite(NamedTuple):
    """How an earlier prompt ends, and what stands there in a later one. Both begin at the same control token."""

    old: str
    new: str


@dataclass(frozen=True)
class Rewriting:
    template: Template
    _recency: RecencyTrials = field(default_factory=RecencyTrials, init=False)

    def rewrite(self, messages: list[Message], at: int, tools: list[ToolSchema]) -> Rewrite | None:
        """From the prompt `messages[:at]` to the prompt `messages`. None if only the whole history can tell."""
        if at > SHORT_HISTORY and self._recency.pass_for(at, self._try_recent):
            return self._of_recent(messages, at, tools)
        return None

    def _of_recent(self, messages: list[Message], at: int, tools: list[ToolSchema]) -> Rewrite | None:
        added = messages[at:]
        history = recent(messages[:at], [message for message in added if message["role"] != "assistant"])
        if image_urls(history + added):  # Templates can number images.
            return None
        old = self.template.attempt(history, tools)
        new = self.template.attempt(history + added, tools)
        controls = list(self.template.codec.control.finditer(common_start(old, new)))
        return Rewrite(old[controls[-1].start() :], new[controls[-1].start() :]) if controls else None

    def _try_recent(self, padding: int) -> bool:
        """Whether recent messages alone decide the change, in a conversation with so many more messages."""
        for reasoning in (True,) if padding else (False, True):
            messages: list[Message] = [{"role": "system", "content": "Be brief."}]
            messages += [trials.user("Earlier"), trials.answer(reasoning=reasoning)] * (padding // 4)
            for turn, calls in enumerate((1, 0, 0, 3 + padding // 4, 0)):
                messages.append(trials.user(f"Question {turn}"))
                messages += trials.exchange(ARGUMENT, reasoning=reasoning) * calls
                messages.append(trials.answer(reasoning=reasoning))
            messages.append(trials.user())
            ends = [at for at, message in enumerate(messages) if message["role"] == "assistant"] + [len(messages)]
            ends = ends[-4:] if padding else ends[2:]
            whole = {end: self.template.attempt(messages[:end], TOOLS) for end in ends}
            for index, at in enumerate(ends):
                for end in ends[index + 1 : index + 4]:
                    found = self._of_recent(messages[:end], at, TOOLS)
                    if not found or whole[at].removesuffix(found.old) + found.new != whole[end]:
                        return False
        return True
