import asyncio
import contextvars
import subprocess
import sys
import threading

import pytest

from agentrl.calling import DeadlineExceeded, OwnThread, call


async def double(x):
    return 2 * x


class Doubler:
    async def __call__(self, x):
        return 2 * x


@pytest.mark.parametrize("fn", [double, Doubler(), lambda x: 2 * x, lambda x: double(x)])
@pytest.mark.parametrize("timeout", [None, 30])
async def test_every_kind_of_function_gives_its_result(fn, timeout):
    assert await call(fn, 4, timeout=timeout) == 8


async def test_threads_are_reused_and_see_the_callers_context():
    variable = contextvars.ContextVar("variable")
    variable.set("seen")
    assert await call(variable.get) == "seen"
    assert len({await call(threading.current_thread) for _ in range(50)}) == 1


async def test_blocking_calls_do_not_wait_for_each_other():
    barrier = threading.Barrier(100)
    assert sorted(await asyncio.gather(*(call(barrier.wait, timeout=30) for _ in range(100)))) == list(range(100))


@pytest.mark.parametrize("error", [SystemExit(3), StopIteration(), asyncio.CancelledError()])
async def test_errors_that_would_stop_the_loop_become_ordinary(error):
    def sync():
        raise error

    async def asynchronous():
        raise error

    for fn in (sync, asynchronous):
        with pytest.raises(RuntimeError, match=type(error).__name__):
            await call(fn)


async def test_a_functions_own_timeout_is_not_the_deadline():
    def fn():
        raise TimeoutError("mine")

    with pytest.raises(TimeoutError, match="mine") as caught:
        await call(fn, timeout=30)
    assert not isinstance(caught.value, DeadlineExceeded)


async def test_a_spinning_thread_is_stopped_at_the_deadline():
    threads = []

    def spin():
        threads.append(threading.current_thread())
        while True:
            pass

    with pytest.raises(DeadlineExceeded, match=r"0\.3 s"):
        await call(spin, timeout=0.3)
    await call(threads[0].join, 20)
    assert not threads[0].is_alive()


async def test_the_deadline_holds_when_cancellation_is_swallowed():
    release = asyncio.Event()

    async def stubborn():
        try:
            await release.wait()
        except asyncio.CancelledError:
            await release.wait()

    with pytest.raises(DeadlineExceeded):
        await call(stubborn, timeout=0.02)
    release.set()


async def test_cancelling_the_caller_cancels_the_function():
    started, stopped = asyncio.Event(), asyncio.Event()

    async def wait():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    task = asyncio.create_task(call(wait))
    await started.wait()
    task.cancel()
    await asyncio.wait_for(stopped.wait(), 20)
    assert task.cancelled()


def test_a_blocked_call_does_not_keep_the_process_alive():
    program = (
        "import asyncio, threading; from agentrl.calling import call\n"
        "asyncio.run(call(threading.Event().wait, timeout=0.05))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert "DeadlineExceeded" in done.stderr


async def test_calls_on_an_own_thread_share_it_until_it_is_dropped():
    own = OwnThread()
    (thread,) = set(await asyncio.gather(*(call(threading.current_thread, thread=own) for _ in range(20))))
    assert await call(threading.current_thread) is not thread
    del own
    await call(thread.join, 20)
    assert not thread.is_alive()


async def test_a_stuck_call_does_not_block_its_own_thread_for_good():
    own, release = OwnThread(), threading.Event()
    stuck = call(release.wait, timeout=0.1, thread=own)
    overdue, after = await asyncio.gather(stuck, call(abs, -1, timeout=30, thread=own), return_exceptions=True)
    release.set()
    assert isinstance(overdue, DeadlineExceeded)
    assert after == 1


async def test_a_lent_thread_ends_when_it_has_been_idle(monkeypatch):
    monkeypatch.setattr("agentrl.calling._IDLE_SECONDS", 0.01)
    thread = await call(threading.current_thread)
    await asyncio.to_thread(thread.join, 30)
    assert not thread.is_alive() and await call(sum, [1, 2]) == 3
