import gc
from dataclasses import dataclass

import anyio
import numpy as np
import pytest

import hwrt
from hwrt import bricks
from hwrt.compiler.function import MAX_SPECIALIZATIONS
from support import eventually, noise, used
from support.bricks import Cube, Increment

HOSTS = ("cpu", "simd")


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    assert found.shape == np.shape(expected)


async def test_a_result_says_what_where_and_how_long(rt):
    result = await rt.run(bricks.MatMul(), noise(3, 4), noise(4, 5))
    close(result.output, noise(3, 4) @ noise(4, 5))
    assert (result.device_id, result.devices, result.tokens_processed) == ("cpu:0", ("cpu:0",), 1)
    assert result.us_per_token == result.run_us > 0 < result.queued_us
    tight = await rt.run(bricks.Silu(), noise(3), budget=hwrt.TokenBudget(1e-6), tokens=3)
    assert (tight.budget_met, tight.us_per_token) == (False, tight.run_us / 3)
    large = await rt.run(bricks.MatMul(), noise(300, 400), noise(400, 500))
    assert large.budget.us_per_token > result.budget.us_per_token


async def test_arrays_work_as_a_numpy_user_expects(rt):
    class Producer:
        __dlpack__, __dlpack_device__ = noise(4, 6).__dlpack__, noise(4, 6).__dlpack_device__

    frozen, big = noise(4, 6), noise(400, 600)
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + frozen.tobytes(), np.float32, offset=1)
    arrays = [
        frozen,
        frozen.T,
        frozen[::-1, ::2],
        frozen[:0],
        frozen.astype(">f4"),
        unaligned,
        big.T,
        big.astype(float),
    ]
    for device in HOSTS:
        for array in (*arrays, np.broadcast_to(frozen[0], (3, 6)), [1.5, 2], np.float64(3), np.int16([1, 2])):
            close((await rt.run(bricks.Multiply(), array, 2, device=device)).output, np.multiply(array, 2))
            close(await rt.get(await rt.put(array, device=device)), array)
        close((await rt.run(bricks.Add(), Producer(), 1.0, device=device)).output, frozen + 1)
        assert (await rt.run(bricks.Silu(), [1.0, 2.0], device=device)).output.dtype == np.float32
        assert (await rt.run(bricks.Add(), [2**62], [1], device=device)).output.tolist() == [2**62 + 1]
    assert (await rt.run(bricks.MatMul(), [[1, 2]], [3, 4])).output.tolist() == [11]


async def test_bad_input_is_named_and_the_runtime_lives_on(rt):
    x = noise(3, 4)
    for arguments, options, cause in (
        ((bricks.MatMul(), x, x), {}, r"MatMul\(float32\[3, 4\], float32\[3, 4\]\): the inner sizes 4 and 3"),
        ((bricks.Add(), x, noise(5)), {}, "do not broadcast"),
        ((bricks.Add(), x), {}, "but was given 1"),
        ((bricks.Softmax(axis=2), x), {}, "axis 2"),
        ((bricks.Silu(), x.astype(complex)), {}, "complex128"),
        ((bricks.Silu(), None), {}, "NoneType"),
        ((bricks.Silu(), [1e300]), {}, "does not fit float32"),
        (
            (bricks.Silu(), np.broadcast_to(x[0, 0], (2**24, 2**24))),
            {},
            "a contiguous copy of .* needs more memory",
        ),
        ((bricks.Embedding(), x, x), {}, "indices must hold integers"),
        ((bricks.Silu, x), {}, r"write Silu\(\)"),
        (("silu", x), {}, "must be a brick"),
        ((bricks.Silu(), hwrt.Spec((3,))), {}, "has no values"),
        ((bricks.Silu(), {"y": x}), {}, r"takes the inputs \['x'\]"),
        ((Increment(), x), {}, "must be Tensors"),
        ((bricks.Silu(), x), {"device": "cuda:7"}, "cuda:7 was asked for.*Available: cpu:0"),
        ((bricks.Silu(), x), {"device": 0}, "device must be"),
        ((bricks.Silu(), x), {"budget": 5}, "TokenBudget"),
    ):
        with pytest.raises(hwrt.HwrtError, match=cause):
            await rt.run(*arguments, **options)
    close((await rt.run(bricks.Add(), {"b": x, "a": 1.0})).output, x + 1)


async def test_a_users_brick_runs_alone_and_inside_a_graph(rt):
    x = noise(3, 4)
    close((await rt.run(Cube(), x)).output, x**3)
    program = await rt.capture(
        lambda x: bricks.Add()(Cube()(bricks.Add()(x, x)), x), x, device="cpu", fallback=True
    )
    for keep in (False, True):
        result = await rt.run(program, x, keep=keep)
        close(await rt.get(result.output) if keep else result.output, (2 * x) ** 3 + x)
        assert result.devices == ("cpu:0", "simd:0")


async def test_bricks_that_differ_never_share_a_plan(rt):
    class Plain(Cube):
        def __init__(self, factor):
            object.__setattr__(self, "factor", factor)

        def reference(self, x):
            return x * self.factor

    @dataclass(frozen=True)
    class WithArray(Plain):
        factor: np.ndarray

    class Negated(bricks.Add):
        def reference(self, a, b):
            return a - b

    for brick in (Plain(2), Plain(3), WithArray(np.float32([4])), WithArray(np.float32([5]))):
        assert (await rt.run(brick, [1.0])).output == brick.factor
    assert (await rt.run(Negated(), 3.0, 1.0)).output == 2
    assert [np.signbit((await rt.run(Plain(zero), 1.0)).output) for zero in (0, -0.0)] == [False, True]


async def test_a_faulty_brick_is_named(rt):
    def mutating(self, x):
        x += 1

    x = noise(3)
    for reference, cause in (
        (lambda self, x: x[1:], "shapes"),
        (lambda self, x: 1 / 0, "ZeroDivisionError"),
        (mutating, "read-only"),
    ):
        with pytest.raises(hwrt.ComputeError, match=f"Faulty.*{cause}"):
            await rt.run(type("Faulty", (Cube,), {"reference": reference})(), x)
    assert (x == noise(3)).all()


async def test_inputs_go_by_name_and_outputs_mirror_the_function(rt):
    def function(a, b):
        return {"sum": bricks.Add()(a, b), "both": (b, np.ones(2))}

    a, b = noise(3), noise(3, seed=1)
    for program in (await rt.capture(function, a, b), await rt.capture(function, {"b": b, "a": a})):
        output = (await rt.run(program, {"a": a, "b": b})).output
        close(output["sum"], a + b)
        assert [x.tolist() for x in output["both"]] == [b.tolist(), [1, 1]]
        with pytest.raises(hwrt.InvalidInputError, match="takes 2 inputs, not 1"):
            await rt.run(program, a)


async def test_an_output_aliases_nothing(rt):
    view = type("View", (Cube,), {"reference": lambda self, x: x[:]})()
    x = noise(100)
    for work in (await rt.capture(lambda x: bricks.Silu()(bricks.Silu()(x)), x), lambda x: x, view):
        outputs = [(await rt.run(work, x)).output for _ in range(2)]
        assert not np.shares_memory(*outputs)
        assert not np.shares_memory(outputs[0], x)
        assert outputs[0].flags.writeable


async def test_one_array_returned_twice_or_kept_by_a_brick_gives_separate_outputs(rt):
    kept = noise(3)
    twice = type(
        "Twice", (Cube,), {"infer": lambda self, x: (x, x), "reference": lambda self, x: (kept, kept)}
    )()
    for work in (twice, lambda x: (bricks.Silu()(x),) * 2):
        first, second = (await rt.run(work, kept, keep=True)).output
        await rt.write(first, np.zeros(3))
        assert (await rt.get(second)).all() and kept.all()
        assert not np.shares_memory(*(await rt.run(work, kept)).output)


async def test_a_first_run_keeps_its_place_before_a_later_write(rt):
    tensor, outputs = await rt.put(np.ones(4)), []

    async def run():
        outputs.append((await rt.run(bricks.Add(), tensor, tensor)).output.tolist())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        await anyio.sleep(0)
        await anyio.sleep(0)
        await rt.write(tensor, np.zeros(4))
    assert outputs == [[2] * 4]


async def test_a_program_is_not_traced_for_each_shape_and_its_plans_share_weights(rt):
    weight, traced = noise(8, 1000), []

    def layer(x):
        traced.append(x.shape)
        return bricks.MatMul()(x, weight[:])

    program = await rt.capture(layer, noise(1, 8))
    await program.warm(hwrt.Spec((3, 8)))
    weight_then, weight[:] = weight.copy(), 0
    for rows in (1, 2, 3, 2, 1):
        close((await rt.run(program, noise(rows, 8))).output, noise(rows, 8) @ weight_then)
    assert traced == [(1, 8), (3, 8)]
    assert used(rt, "cpu") == weight.nbytes
    del program
    await eventually(lambda: used(rt, "cpu") == 0)


@pytest.mark.slow
async def test_ever_new_shapes_do_not_grow_memory(rt):
    program = await rt.capture(lambda x: bricks.Silu()(bricks.Silu()(x)), noise(1))
    for size in range(2000, 2000 + 5 * MAX_SPECIALIZATIONS):
        await rt.run(program, np.ones(size, np.float32))
    await eventually(lambda: used(rt, "cpu") <= MAX_SPECIALIZATIONS * 9000)


async def test_concurrent_runs_of_one_program_keep_apart(rt):
    program, outputs = await rt.capture(lambda x: bricks.Add()(bricks.Multiply()(x, x), x), noise(2)), {}

    async def run(index):
        x = np.full(2 + index % 3, index, np.float32)
        outputs[index] = (await rt.run(program, x, device=HOSTS[index % 2])).output[-1]

    async with anyio.create_task_group() as tasks:
        for index in range(300):
            tasks.start_soon(run, index)
    assert outputs == {index: index * index + index for index in range(300)}


async def test_put_copies_and_programs_see_writes_on_any_device(rt):
    for home in HOSTS:
        values = np.zeros((4, 2), np.float32)
        weight = await rt.put(values, device=home)
        values += 100
        program = await rt.capture(lambda x, weight=weight: bricks.Add()(x, weight), 0.0)
        for step in (1, 2):
            await rt.write(weight, np.full((1, 2), step), at=3)
            await rt.run(Increment(), weight) if home == "simd" else await rt.write(
                weight, await rt.get(weight) + 1
            )
            for device in (*HOSTS, "minimal"):
                assert (await rt.run(program, 0.0, device=device)).output[:, 0].tolist() == [step] * 3 + [
                    step + 1
                ]


async def test_a_write_that_does_not_fit_changes_nothing(rt):
    tensor = await rt.zeros((4, 2))
    for rows, at in (
        (np.ones((2, 2)), 3),
        (np.ones((1, 2)), -1),
        (np.ones((1, 3)), 0),
        (np.ones(2), 0),
        (np.ones((1, 2)), 0.5),
    ):
        with pytest.raises(hwrt.InvalidInputError):
            await rt.write(tensor, rows, at=at)
    assert not (await rt.get(tensor)).any()


async def test_a_node_that_writes_runs_where_its_tensor_lives(rt):
    with pytest.raises(hwrt.UnsupportedError, match="writes in place to a tensor on cpu:0"):
        await rt.run(Increment(), await rt.zeros((2,), device="cpu"))


async def test_a_program_keeps_its_tensors_alive_but_refuses_a_freed_one(rt):
    def adding(tensor):
        return lambda x: bricks.Add()(x, tensor)

    program = await rt.capture(adding(await rt.put(noise(3))), noise(3))
    gc.collect()
    close((await rt.run(program, noise(3))).output, 2 * noise(3))
    for device in HOSTS:
        weight = await rt.put(noise(3), device="cpu")
        program = await rt.capture(adding(weight), noise(3), device=device)
        await rt.free(weight)
        for misuse in (
            rt.run(program, noise(3)),
            rt.run(bricks.Silu(), weight, device=device),
            rt.get(weight),
        ):
            with pytest.raises(hwrt.UseAfterFreeError):
                await misuse
        with pytest.raises(hwrt.DoubleFreeError):
            await rt.free(weight)


async def test_after_a_reset_programs_link_again_and_old_tensors_are_refused(rt):
    x, old, elsewhere = noise(3), await rt.put(noise(3), device="cpu"), await rt.put(noise(3), device="simd")
    program = await rt.capture(lambda y: bricks.Add()(bricks.Add()(y, x), elsewhere), x, device="cpu")
    await rt.device("cpu").reset()
    close((await rt.run(program, x)).output, 3 * x)
    with pytest.raises(hwrt.UseAfterResetError):
        await rt.run(program, old)


async def test_a_program_is_a_hardware_operation(rt):
    x, (cpu, simd, minimal) = noise(64, 64), map(rt.device, (*HOSTS, "minimal"))
    program = await rt.capture(bricks.MatMul(), x, x)
    program.validate_params()
    assert program.requirements().min_memory == 3 * x.nbytes
    assert 0 < program.estimate_cost(cpu, [x[:1], x]) < program.estimate_cost(cpu, [x, x])
    assert program.estimate_cost(minimal, [x, x]) == np.inf
    assert rt.scheduler.schedule_operation(program, [x, x]).device_id == "cpu:0"
    assert (await program.execute(simd, [x, x])).device_id == "simd:0"
    handle = await program.start(simd, [x, x])
    close((await program.results(handle)).output, x @ x)
    await program.cancel(handle)
    assert (handle.operation_name, handle.device_id, await program.status(handle)) == (
        "MatMul",
        "simd:0",
        "completed",
    )


async def test_an_operation_that_is_no_program_is_placed_by_its_survey(rt):
    class Lookup:
        name = "lookup"
        validate_params = requirements = estimate_cost = lambda *arguments: None

        def survey(self, inputs):
            return hwrt.hardware.Survey(self.name, {"cpu:0": ("a lookup",)})

        async def execute(self, device, inputs):
            return device.device_id, *inputs

    assert (await rt.run(Lookup(), 7)).output == ("simd:0", 7)
