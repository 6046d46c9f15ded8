import gc
import inspect
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import blocking, bricks
from support import eventually, noise
from support.bricks import Gate
from support.checkpoints import IDS, KINDS, write_checkpoint


@pytest.fixture
def rt():
    with blocking.Runtime() as runtime:
        yield runtime


def run_script(script):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)


def test_tensors_programs_jobs_and_devices_need_no_await(rt):
    x, w = noise(2, 4), rt.put(np.eye(4))
    program = rt.capture(lambda x: bricks.MatMul()(x, w), x)
    program.warm(noise(3, 4))
    rt.write(w, 2 * np.eye(4))
    np.testing.assert_array_equal(rt.get(rt.run(program, x, keep=True).output), 2 * x)
    job = rt.start(program, x, device="simd")
    assert (job.result().device_id, job.status) == ("simd:0", "completed")
    assert rt.device("simd").metrics().operations_done > 0
    assert [device.device_id for device in rt.devices] == list(rt.health())
    rt.free(w)
    with pytest.raises(hwrt.UseAfterFreeError):
        rt.get(w)
    assert "priority" in inspect.signature(rt.run).parameters
    assert "inventory" in dir(rt)


def test_a_scope_frees_what_its_own_thread_made_and_a_tensor_names_its_line(rt):
    with rt.scope() as scope, ThreadPoolExecutor() as pool:
        tensors = [rt.put(noise(1)), scope.keep(rt.put(noise(2))), pool.submit(rt.put, noise(3)).result()]
    live = rt.live_tensors()
    assert [each.spec for each in live] == [tensor.spec for tensor in tensors[1:]]
    assert live[0].made_at.startswith(__file__)


def test_threads_share_one_model_and_get_the_answers_of_async_code(rt, folder):
    async def awaited(_, model, prompt):
        return (await model.generate(prompt, max_tokens=20)).tokens

    model, prompts = rt.load(folder), [f"question {index}" for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        streamed = list(pool.map(lambda p: [x.token for x in model.generate(p, max_tokens=20)], prompts))
    assert streamed == [rt.call(awaited, model, prompt) for prompt in prompts]
    assert model.generate(prompts[0], max_tokens=20).result().tokens == streamed[0]
    assert model.score(prompts[0]).tokens == model.tokenize(prompts[0])


def test_leaving_the_loop_stops_an_answer_but_inside_with_it_goes_on(rt, folder):
    model = rt.load(folder)
    generation = model.generate("Hi")
    for _ in generation:
        break
    assert generation.finish_reason == "cancelled"
    with pytest.raises(hwrt.JobCancelledError):
        generation.result()
    with model.generate("Hi", max_tokens=9) as generation:
        pieces = [next(iter(generation)), *generation]
        assert [piece.token for piece in pieces] == generation.result().tokens
    with pytest.raises(hwrt.ContextLengthError), model.generate("x" * 2000):
        pass
    with pytest.raises(hwrt.ContextLengthError):
        list(model.generate("x" * 2000))
    late = model.generate("Hi")
    with pytest.raises(TimeoutError):
        late.result(timeout=0.001)
    assert late.finish_reason == "cancelled"
    rt.close()
    assert (str(generation), generation.usage.completion_tokens) == ("".join(p.text for p in pieces), 9)


def test_a_model_records_its_routes_inside_with(rt, tmp_path):
    model = rt.load(write_checkpoint(tmp_path / "tiny", **KINDS["granitemoe"]))
    with model.routes(trace=100) as routes:
        model.score(IDS)
        so_far, first = routes.snapshot(), routes.window()
        model.score(IDS[:3])
    assert first.counts.shape[1] == model.experts > 0
    np.testing.assert_array_equal(so_far.counts, first.counts)
    assert routes.last.counts.sum() * len(IDS) == first.counts.sum() * 3 > 0
    with pytest.raises(hwrt.RuntimeStateError, match="only inside"):
        routes.window()


def test_another_thread_reads_a_programs_windows_until_the_block_ends(rt):
    logits = noise(5, 8)
    program = rt.capture(bricks.TopKRouter(2), logits)
    with ThreadPoolExecutor() as pool:
        with rt.routes(program) as routes:
            chosen, _ = rt.run(program, logits).output
            windows = routes.windows(every=0.005)
            first, rest = next(windows), pool.submit(list, windows)
            rt.run(program, logits)
        counts = sum(window.counts[0] for window in (first, *rest.result(10)))
    np.testing.assert_array_equal(counts, 2 * np.bincount(chosen.ravel(), minlength=8))
    with rt.routes(program):
        rt.close()


@pytest.mark.parametrize("loop_busy_s", [0, 0.3])
def test_an_interrupt_cancels_the_call_and_the_runtime_goes_on(rt, request, loop_busy_s):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    gate, never = Gate(), Gate()
    job = rt.start(gate, noise(3), device="simd")
    with pytest.raises(TimeoutError):
        job.result(timeout=0.01)
    rt._bridge.call_soon(lambda: time.sleep(loop_busy_s))
    threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        rt.run(never, noise(3), device="simd")
    time.sleep(2 * loop_busy_s)
    while rt.health()["simd:0"].jobs > 1:
        time.sleep(0.001)
    gate.opened.set()
    job.result()
    assert rt.drain(10)
    assert not never.entered.is_set()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_it_works_where_a_loop_is_running_already_as_in_a_notebook(backend):
    async def cell():
        with blocking.Runtime() as rt:
            return rt.run(bricks.Add(), [1], [2]).output

    assert anyio.run(cell, backend=backend) == [3]


def test_a_blocking_call_on_its_own_loop_is_refused_and_does_not_hang(rt):
    async def confused(_):
        rt.run(bricks.Silu(), [1.0])

    with pytest.raises(hwrt.RuntimeStateError, match="wait for itself"):
        rt.call(confused)


@pytest.mark.parametrize("drain_timeout", [0, 30])
def test_closing_answers_every_waiting_thread_and_leaves_no_thread(folder, drain_timeout):
    before = set(threading.enumerate())
    with ThreadPoolExecutor() as pool:
        with blocking.Runtime(hwrt.Config(drain_timeout=drain_timeout)) as rt:
            generation = rt.load(folder).generate("Hi", max_tokens=300)
            reader = pool.submit(list, generation)
            sleeper = pool.submit(rt.call, lambda _: anyio.sleep_forever())
            while not generation.tokens:
                time.sleep(0.001)
        assert isinstance(sleeper.exception(10), hwrt.RuntimeStateError)
        if drain_timeout:
            assert len(reader.result(10)) == 300
        else:
            assert isinstance(reader.exception(10), hwrt.RuntimeStateError)
    assert set(threading.enumerate()) <= before
    rt.close()
    with pytest.raises(hwrt.RuntimeStateError, match="closed"):
        rt.run(bricks.Silu(), [1.0])


async def test_one_that_is_dropped_or_fails_to_open_leaves_no_thread(folder):
    before = set(threading.enumerate())
    with pytest.raises(hwrt.DeviceUnavailableError):
        blocking.Runtime(hwrt.Config(device={"prefer": "npu", "required": True}))
    assert set(threading.enumerate()) <= before
    model = blocking.Runtime().load(folder)
    gc.collect()
    assert len(model.generate("Hi", max_tokens=2).result().tokens) == 2
    del model
    await eventually(lambda: set(threading.enumerate()) <= before)


@pytest.mark.slow
def test_a_script_may_forget_to_close_and_a_forked_child_is_told_what_to_do():
    done = run_script("""
        import os, sys, warnings, hwrt
        warnings.simplefilter("ignore", DeprecationWarning)
        rt = hwrt.blocking.Runtime()
        if not os.fork():
            try:
                rt.run(hwrt.bricks.Silu(), [1.0])
            except hwrt.RuntimeStateError as error:
                print(error)
            sys.exit()
        assert os.wait()[1] == 0
        rt.run(hwrt.bricks.Silu(), [1.0])
    """)
    assert "after the fork" in done.stdout
    assert not done.stderr
