"""One episode's conversation with the model: messages in, a message out, and an exact record of the tokens."""

from array import array
from dataclasses import replace

from agentrl.chat.chat_format import ChatFormat, Encoded
from agentrl.chat.normalise import off_loop_if_images
from agentrl.chat.record import (
    Prompt,
    TurnRecord,
    TurnTokens,
    continuing,
    forking,
    lay_out,
    rewritten,
    spelled_after,
    spelled_out,
)
from agentrl.chat.streaming import ReplyStream, StopStringFound
from agentrl.engines.protocol import Engine, Generation, Request, RequestTooLong
from agentrl.messages import Message
from agentrl.rollouts.base_session import BaseSession, Reply, TurnRequest
from agentrl.rollouts.constraints import grammar_for
from agentrl.rollouts.cut_reply import with_deferred_routes
from agentrl.rollouts.episode_log import digest_of
from agentrl.rollouts.logged_reply import LoggedEngine, packed
from agentrl.sampling import Sampling
from agentrl.trajectory import Token, Trajectory


class Session(BaseSession):
    """Samples replies from an engine. Each call encodes only what is new: sampled ids are never encoded again."""

    def __init__(
        self,
        engine: Engine,
        chat_format: ChatFormat,
        *,
        sampling: Sampling = Sampling(),  # noqa: B008 (frozen)
        max_tokens: int | None = None,
        group_seed: int = 0,
    ) -> None:
        super().__init__(sampling=sampling, max_tokens=max_tokens, group_seed=group_seed)
        self.engine = engine
        self.chat_format = chat_format
        self._tokens: dict[TurnRecord, TurnTokens] = {}
        self._latest: tuple[Prompt, Encoded] | None = None
        """The last prompt, and its whole spelling."""

    def _sibling(self, sampling: Sampling) -> "Session":
        return Session(
            self.engine, self.chat_format, sampling=sampling, max_tokens=self.max_tokens, group_seed=self.group_seed
        )

    async def _answer(self, request: TurnRequest) -> Reply:
        chat = self.chat_format.with_thinking(request.thinking)
        parser = chat.parser(with_calls=bool(request.tools))
        parent, new = await self._encode_new(request, chat)
        added = new.added
        grammar = await grammar_for(chat, request.sampling, request.tools, request.tool_choice, added.ending)
        prompt = spelled_after(new, self._tokens, *self._latest) if self._latest else spelled_out(new, self._tokens)
        self._latest = (new, prompt)
        room = self.context_limit.reply_tokens(len(prompt.ids), request.sampling.max_new_tokens)
        sampling = replace(request.sampling, max_new_tokens=room)

        stream = ReplyStream(
            chat,
            parser,
            parser.opened_by(added.ending),
            request.stop,
            request.on_delta,
            on_call=request.on_call,
            tools=request.tools,
            id_seed=(len(request.path), request.number),
        )
        asked = Request(
            prompt=prompt.ids,
            images=prompt.images,
            sampling=sampling,
            stop_ids=self.chat_format.stop_ids,
            top_logprobs=request.top_logprobs,
            streamed=bool(request.stop or request.on_delta or request.on_call),
            grammar=grammar,
            routes_from=new.routes_from,
        )
        key = self._log_key(request, new, prompt)
        if logged := self.log.logged_reply(key):
            generation = await self._generate(LoggedEngine(logged), request, asked, stream)
        else:
            generation = await self._generate(self.engine, request, asked, stream)
            if self.log.journal:
                oldest = min((token.version for token in generation.tokens), default=None)
                await self.log.add_reply(key, packed(generation), oldest, trained=self.trained)
        ids = [token.id for token in generation.tokens]
        was_cut = generation.finish == "length"
        sampled, parsed = stream.close(ids, was_cut)

        turn = self._add_turn(request, parsed.message(), parent, was_cut)
        self._tokens[turn] = TurnTokens(
            chat_format=chat,
            prompt=new,
            reply=generation.tokens,
            ids=added.ids + ids,
            routes_known=asked.routes_known_after(generation.tokens),
            key=key,
            shared=key in self.log.shared,
            sampled=sampled,
            sampling=sampling,
        )
        return Reply(
            message=turn.reply.handed_out or {},
            finish=generation.finish,
            prompt_tokens=len(prompt.ids),
            turn=len(self._turns) - 1,
            record=turn,
            tokens=list(generation.tokens),
            stop_string=stream.stop_string,
            malformed=parsed.malformed,
        )

    async def _encode_new(self, request: TurnRequest, chat: ChatFormat) -> tuple[TurnRecord | None, Prompt]:
        """The turn that a prompt continues, if any, and the prompt's tokens."""
        messages = [node.message for node in request.path]
        parent = self._latest_turn(request.path)
        if parent and parent.tools == request.tools and self._tokens[parent].chat_format is chat:
            at = request.path.index(parent.reply)
            sampled = self._tokens[parent].sampled
            tail = await off_loop_if_images(
                messages[at:], lambda: chat.encode_tail(messages, at, sampled, parent.tools)
            )
            if tail:
                return parent, continuing(parent, tail, self._tokens)
        if prompt := self._rewrite(request, chat, messages):
            return None, prompt
        whole = await off_loop_if_images(messages, lambda: chat.encode(messages, request.tools))
        return None, forking(parent or next(reversed(self._tokens), None), whole, self._tokens)

    def _rewrite(self, request: TurnRequest, chat: ChatFormat, messages: list[Message]) -> Prompt | None:
        """A forking prompt, made from the last one that forked, which is spelled just as the template spells it."""
        turn = self._latest_turn(request.path)
        while turn and turn.parent:
            turn = turn.parent
        if not turn or turn.tools != request.tools or self._tokens[turn].chat_format is not chat:
            return None
        found = chat.encode_rewrite(messages, request.path.index(turn.reply), request.tools)
        return rewritten(turn, *found, self._tokens) if found else None

    def _log_key(self, request: TurnRequest, prompt: Prompt, whole: Encoded) -> str:
        """It stands for every token of the prompt, and for how the reply is drawn."""
        if not self.log.journal:
            return ""
        before = None
        added = whole
        # The base's key covers its own prompt. For a rewritten history, the base depends on which call came last.
        if prompt.base and self._latest_turn(request.path):
            base = self._tokens[prompt.base]
            before = [base.key, array("i", base.ids).tobytes(), prompt.start]
            added = prompt.added
        images = [placed.image.digest for placed in added.images]
        return self.log.key(self.role_name, before, array("i", added.ids).tobytes(), images, request.manner)

    async def _generate(self, engine: Engine, turn: TurnRequest, request: Request, stream: ReplyStream) -> Generation:
        def on_token(token: Token) -> None:
            heard()
            if request.streamed:
                stream.on_token(token)

        with self.engine_watch.request(turn.path[-1]) as heard:
            try:
                return await engine.generate(request, on_token)
            except StopStringFound:
                return Generation(tokens=await with_deferred_routes(engine, request, stream.tokens), finish="stop")
            except RequestTooLong as error:
                raise self.context_limit.error(str(error)) from None

    def prompt_digest(self, turn: TurnRecord) -> str:
        """A hash of the tokens and images that a reply was sampled after."""
        prompt = spelled_out(self._tokens[turn].prompt, self._tokens)
        return digest_of([array("i", prompt.ids).tobytes(), [placed.image.digest for placed in prompt.images]])

    def trajectory(self) -> Trajectory:
        segments, turns = lay_out(self._kept_turns(), self._tokens)
        return self._trajectory_of(segments, turns).read_by(self.chat_format.tokenizer)

    @property
    def model_name(self) -> str:
        return self.chat_format.tokenizer.name_or_path or "policy"

    @property
    def fullest_reply(self) -> float:
        kept = (self._tokens[turn] for turn in self._kept_turns())
        return max((len(tokens.reply) / tokens.sampling.max_new_tokens for tokens in kept), default=0.0)

    def count_tokens(self, text: str) -> int:
        return len(self.chat_format.codec.encode(text))
