import random
import signal
import time

import pytest

import agentrl
from tests.distributed.driver import wait_until

TITLES = {"shard": "ray::ShardActor", "worker": "ray::WorkerActor", "engine": "ray::EngineActor"}


def kill_in_turn(driver, victims, flags, draws, overlapping):
    """A kill follows a finished step or, for a share of them, lands while the run recovers from the one before."""
    driver.start("--steps", 10**6, *flags)
    driver.wait_for_a_step()
    for number, victim in enumerate(victims):
        time.sleep(draws.uniform(0, 1))
        if victim == "driver":
            driver.descendants()
            driver.process.kill()
            driver.process.wait()
            driver.remember_the_store()
            driver.start("--steps", 10**6, *flags)
        else:
            draws.choice(wait_until(lambda title=TITLES[victim]: driver.descendants(title))).kill()
            driver.remember_the_store()
        if draws.random() >= overlapping or number == len(victims) - 1:
            driver.wait_for_a_step()


def stop(driver, number):
    """Returns the steps trained, all of which a checkpoint must cover."""
    assert driver.signal_group(number) == 128 + number, driver.log.read_text()
    steps = len(driver.rows())
    assert (driver.out / "checkpoints" / f"step-{steps}").is_dir()
    driver.assert_nothing_is_left_running()
    return steps


@pytest.mark.slow
def test_a_run_survives_a_kill_of_each_part_and_ctrl_c(driver):
    kill_in_turn(driver, ["driver", *TITLES], ["--workers", 1], random.Random(0), overlapping=0)
    steps = stop(driver, signal.SIGINT) + 3
    agentrl.train(agentrl.Recipe.load(driver.recipe), driver.out, steps=steps)  # off Ray, which needs no new process
    driver.assert_whole(steps)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_run_survives_24_kills_and_sigterm(driver):
    draws, flags = random.Random(1), ["--workers", 2, "--shards", 2, "--engines", 2]
    victims = [victim for _ in range(6) for victim in draws.sample([*TITLES, "driver"], 4)]
    kill_in_turn(driver, victims, flags, draws, overlapping=0.3)
    steps = stop(driver, signal.SIGTERM) + 5
    driver.start("--steps", steps, *flags)
    assert driver.process.wait(240) == 0, driver.log.read_text()
    driver.assert_whole(steps)
