"""A real OpenEnv server, with the default of one session at a time."""

import contextlib
import socket
import threading
import time

import pydantic
import uvicorn


def make_app():
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Say(Action):
        text: str = pydantic.Field(min_length=2)

    class Heard(Observation):
        heard: str

    class Echo(Environment):
        """Pays for each character, for two turns."""

        turns = 0

        def reset(self, seed=None, episode_id=None, topic="anything"):
            return Heard(heard=f"{topic} {seed}", metadata={"answer": "hidden"})

        def step(self, action):
            if action.text == "raise":
                raise KeyError("no such move")
            if action.text.startswith("sleep"):
                time.sleep(float(action.text.split()[1]))
            self.turns += 1
            return Heard(heard=action.text, reward=len(action.text), done=self.turns == 2)

        @property
        def state(self):
            return State()

    return create_fastapi_app(Echo, Say, Heard)


@contextlib.contextmanager
def serving():
    server = uvicorn.Server(uvicorn.Config(make_app(), log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
