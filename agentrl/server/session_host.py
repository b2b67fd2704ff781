"""`session.base_url` in a recipe: a private server that starts only if an agent asks for it."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from agentrl.calling import DeadlineExceeded
from agentrl.errors import import_extra
from agentrl.rollouts.base_session import BaseSession
from agentrl.rollouts.context_limit import ContextFull
from agentrl.server.conversation import PLAYING, Conversation, Play
from agentrl.server.directory import Directory
from agentrl.server.limits import Limits
from agentrl.trajectory import StopReason

if TYPE_CHECKING:
    from agentrl.server.listener import Listener


class SessionHost:
    """Serves the sessions of one event loop. It has no route that creates, rewards or finishes one."""

    def __init__(self) -> None:
        self._directory = Directory()
        self._listener: Listener | None = None
        self._lock = threading.Lock()  # an agent may first read `base_url` on a thread

    def __reduce__(self) -> tuple[Any, ...]:
        return SessionHost, ()

    @contextmanager
    def expose(self, session: BaseSession, *, trained: bool = True) -> Iterator[None]:
        """Give `session` a `base_url` until the block ends, and one to each of its roles.

        An episode whose last call over HTTP failed ends as it would in process, whatever its client made of the error.
        """
        loop = asyncio.get_running_loop()
        thread = threading.get_ident()
        play = Play()
        conversations: dict[BaseSession, Conversation] = {}

        def publish(seat: BaseSession = session) -> str:
            with self._lock:
                self._listener = self._listener or self._listen(loop, thread, session)
                if seat not in conversations:
                    is_trained = trained and seat.trained and not seat.sampling.is_greedy
                    conversations[seat] = Conversation(seat, trained=is_trained, play=play)
                if not play.has_ended:
                    self._directory.add(conversations[seat])
                return conversations[seat].base_url(self._listener.url)

        def last_failure() -> Exception | None:
            return next((each.failure for each in conversations.values() if each.failure), None)

        session.publish = publish
        playing = PLAYING.set(play)
        try:
            yield
        except Exception as error:
            if (failure := last_failure()) and not isinstance(error, DeadlineExceeded):
                raise failure from error
            raise
        finally:
            PLAYING.reset(playing)
            with self._lock:
                play.has_ended = True
            for conversation in conversations.values():
                conversation.close()
                self._directory.remove(conversation.id)
        failure = last_failure()
        if isinstance(failure, ContextFull):
            session.finish(StopReason.MAX_TOKENS)
        elif failure:
            raise failure

    async def aclose(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            await listener.aclose()

    def _listen(self, loop: asyncio.AbstractEventLoop, thread: int, session: BaseSession) -> "Listener":
        import_extra("agentrl.server.model_routes", "server")
        from agentrl.server.dispatcher import Dispatcher
        from agentrl.server.listener import Listener
        from agentrl.server.model_routes import build_app
        from agentrl.server.relay import Relay

        dispatcher = Dispatcher(model=session.model_name, limits=Limits())
        listener = Listener.bind("127.0.0.1", 0)
        listener.start_on_thread(Relay(build_app(dispatcher, self._directory), self._directory, loop, thread))
        return listener
