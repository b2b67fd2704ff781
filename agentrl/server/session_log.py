"""The journal of an outside agent's session. The agent will not ask again, so the server replays its calls itself."""

from dataclasses import asdict, replace
from typing import Any

from agentrl.chat.history import Node
from agentrl.engines.protocol import Generation
from agentrl.errors import EngineError
from agentrl.messages import Message, ToolSchema
from agentrl.rollouts.base_session import BaseSession, Reply
from agentrl.rollouts.context_limit import ContextFull, PromptTooLong
from agentrl.rollouts.logged_reply import LoggedEngine, packed
from agentrl.rollouts.session import Session
from agentrl.sampling import Sampling
from agentrl.server.apis.base import Json
from agentrl.server.conversation import Call, Conversation
from agentrl.server.memory import Remembered
from agentrl.server.toolset import ClientTool
from agentrl.store.cells import StoreError
from agentrl.store.journal import EpisodeJournal

_FAILURES: dict[str, type[Exception]] = {"context": ContextFull, "prompt": PromptTooLong, "engine": EngineError}


class SessionLog:
    """Logs each message and each list of tools once. Later entries name them by their place."""

    def __init__(self, journal: EpisodeJournal, session: BaseSession) -> None:
        assert isinstance(session, Session)  # a server takes no endpoint
        self._journal = journal
        self._session = session
        self._nodes: list[Node] = []
        self._places: dict[Node, int] = {}
        self._tools: list[list[ToolSchema]] = []

    def note(self, kind: str, **fields: Any) -> None:
        self._journal.note({"kind": kind} | fields)

    async def save(self) -> None:
        await self._journal.save()

    def note_reply(self, call: Call, sampling: Sampling, reply: Reply, dropped: list[str]) -> None:
        record = reply.record
        *prompt, _ = record.reply.path()
        known = [node for node in prompt if node in self._places]
        is_new_toolset = record.tools not in self._tools
        self.note(
            "reply",
            call=call.id,
            number=record.number,
            after=self._places[known[-1]] if known else None,
            messages=[node.message for node in prompt[len(known) :]],
            tools=record.tools if is_new_toolset else self._tools.index(record.tools),
            sampling=vars(sampling),
            stop=list(call.stop),
            thinking=call.thinking,
            dropped=dropped,
            prompt=self._session.prompt_digest(record),
            reply=packed(Generation(tokens=reply.tokens, finish=reply.finish)),
        )
        self._register(reply, len(known))

    def note_failure(self, error: Exception) -> None:
        failure = next(name for name, kind in _FAILURES.items() if isinstance(error, kind))
        self.note("failed", failure=failure, error=str(error))

    def note_response(self, call: Call, reply: Reply, response: Remembered) -> None:
        """What a later request to the Responses API may name."""
        self.note(
            "response",
            call=call.id,
            last=self._places[reply.record.reply],
            length=len(response.messages),
            tools=[asdict(tool) for tool in response.tools],
            output=response.output,
        )

    async def replay(self, conversation: Conversation, entries: list[Json]) -> None:
        """Bring a new conversation to where the logged one was. Nothing is sampled.

        Raises StoreError if a prompt is not the very one that its reply was sampled after.
        """
        session = self._session
        for entry in entries:
            match entry["kind"]:
                case "reply":
                    await self._replay_reply(conversation, entry)
                case "answered":
                    conversation.turns[entry["call"]] = entry["turn"]
                    conversation.unconfirmed = entry["call"]
                    conversation.failure = None
                case "failed":
                    conversation.failure = _FAILURES[entry["failure"]](entry["error"])
                case "withdrawn":
                    conversation.withdraw(entry["call"])
                case "reward":
                    session.reward_turn(entry["reward"], entry["turn"])
                case "response":
                    messages = self._conversation(entry["last"])[-entry["length"] :]
                    tools = [ClientTool(**tool) for tool in entry["tools"]]
                    conversation.memory[entry["call"]] = Remembered(
                        messages=messages, tools=tools, output=entry["output"]
                    )
        session.number_calls_from(1 + max((entry.get("number", -1) for entry in entries), default=-1))

    async def _replay_reply(self, conversation: Conversation, entry: Json) -> None:
        session = self._session
        known = self._conversation(entry["after"])
        tools = self._tools[entry["tools"]] if isinstance(entry["tools"], int) else entry["tools"]
        engine = session.engine
        session.engine = LoggedEngine(entry["reply"])
        session.number_calls_from(entry["number"])
        try:
            reply = await session.complete(
                known + entry["messages"],
                conversation.steadier.tools(tools),
                sampling=replace(Sampling(**entry["sampling"]), json_schema=None),  # no grammar is needed
                stop=entry["stop"],
                thinking=entry["thinking"],
            )
        finally:
            session.engine = engine
        if session.prompt_digest(reply.record) != entry["prompt"]:
            raise StoreError("its messages now give other tokens, as when the chat template writes today's date")
        conversation.add_reply(entry["call"], reply, entry["dropped"])
        self._register(reply, len(known))

    def _register(self, reply: Reply, known: int) -> None:
        """Give a place to each message of a reply's conversation, after the first `known`."""
        for node in reply.record.reply.path()[known:]:
            self._places[node] = len(self._nodes)
            self._nodes.append(node)
        if reply.record.tools not in self._tools:
            self._tools.append(reply.record.tools)

    def _conversation(self, place: int | None) -> list[Message]:
        """The messages up to a place. A reply is the very object that was handed out, which tells it from its twins."""
        return [] if place is None else [node.handed_out or node.message for node in self._nodes[place].path()]
