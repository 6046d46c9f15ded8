"""The order of a device's queue and its rules for preempting, on a clock that the test moves."""

import math
import random

import pytest

from hwrt.hardware.queue import MAX_PAUSED, PAUSE_RATIO, Entry, LaunchQueue, Priority


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def launch(level=0, deadline=math.inf, arrival=0, us=1e6):
    return Entry(priority=Priority(-level, deadline, arrival), expected_us=us, step_us=us / 100)


def with_running(entry):
    clock = Clock()
    queue = LaunchQueue(clock)
    queue.put(entry)
    assert queue.get() is entry
    return queue, clock


def test_launches_leave_by_priority_then_deadline_then_arrival():
    rng, queue = random.Random(0), LaunchQueue(Clock())
    entries = [launch(rng.randrange(3), rng.choice([1, 2, math.inf]), at) for at in range(500)]
    for entry in entries:
        queue.put(entry)
    for entry in entries[::3]:
        assert queue.cancel(entry)
    left = sorted((each for each in entries if not each.is_cancelled), key=lambda each: each.priority)
    assert [queue.get() for _ in left] == left


def test_other_calls_keep_their_order_and_take_turns_with_earlier_launches():
    queue, launches, copies = (
        LaunchQueue(Clock()),
        [launch(arrival=at) for at in range(2)],
        [Entry(), Entry()],
    )
    for entry in (*launches, *copies):
        queue.put(entry)
    assert [queue.get() for _ in range(4)] == [launches[0], copies[0], launches[1], copies[1]]


@pytest.mark.parametrize(
    ("running", "arriving", "preempts"),
    [
        (launch(), launch(level=1), True),
        (launch(), launch(deadline=5), True),
        (launch(), launch(us=1e5), True),
        (launch(), launch(us=2e5), False),
        (launch(us=900), launch(us=1), False),
        (launch(level=1), launch(us=1), False),
        (launch(deadline=1.05), launch(us=1e5), False),
        (launch(deadline=2), launch(us=1e5), True),
        (Entry(priority=Priority(), expected_us=1e6), launch(level=1), False),
    ],
)
def test_a_run_is_interrupted_for_a_more_urgent_call_or_a_far_shorter_one(running, arriving, preempts):
    queue, _ = with_running(running)
    queue.put(arriving)
    assert bool(running.interrupt.value) == preempts
    assert queue.switch(running) is (arriving if preempts else running)


def test_a_run_keeps_its_share_of_the_device_under_endless_urgent_calls():
    long, step, own = launch(), 0.001, 0
    queue, clock = with_running(long)
    current = long
    for at in range(4000):
        queue.put(launch(level=1, arrival=at, us=1000))
        clock.now += step
        own += current is long
        current = queue.switch(long) if current is long else queue.get()
    assert own / 4000 == pytest.approx(1 / (1 + PAUSE_RATIO), abs=0.01)


def test_only_so_many_runs_are_paused_at_once():
    queue, _ = with_running(current := launch())
    for level in range(1, 2 * MAX_PAUSED):
        queue.put(launch(level))
        current = queue.switch(current)
    assert current.priority.negated_level == -MAX_PAUSED


def test_a_paused_run_that_is_cancelled_ends_before_anything_else_starts():
    queue, _ = with_running(long := launch())
    for at in range(2):
        queue.put(launch(level=1, arrival=at))
    assert queue.switch(long) is not long
    assert not queue.cancel(long)
    assert queue.get() is long
    assert long.interrupt.value
