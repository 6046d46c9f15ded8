"""A chain's tolerance follows its steps: it allows what their rounding can do, and no more."""

import numpy as np
import pytest

import hwrt
from hwrt import Spec, bricks
from hwrt.bricks import Add, Divide, ElementwiseChain, Exp, Multiply, Subtract, Tanh
from hwrt.bricks.assertions import Evidence
from hwrt.testing.cases import case
from support import noise

ONE = np.ones((), np.float32)


def check(brick, inputs, output):
    bricks.equiv_scalar().check(Evidence(brick, tuple(inputs), (np.asarray(output, np.float32),)))


def test_one_element_that_is_a_little_off_is_found():
    chain, (a, b) = ElementwiseChain([(Multiply(), 0, 1), (Tanh(), 2), (Add(), 3, 0)]), noise(2, 5, 7)
    output = np.tanh(a * b) + a
    check(chain, (a, b), output)
    output[3, 4] += 1e-4
    with pytest.raises(hwrt.AssertionFailedError, match=r"\(3, 4\)|\[3, 4\]"):
        check(chain, (a, b), output)


def test_only_the_elements_at_a_pole_go_unjudged():
    chain = ElementwiseChain([(Exp(), 0), (Subtract(), 2, 1), (Divide(), 1, 3)])
    x = np.array([1e-7, 1], np.float32)
    check(chain, (x, ONE), [np.inf, 1 / (np.e - 1)])
    with pytest.raises(hwrt.AssertionFailedError):
        check(chain, (x, ONE), [np.inf, 1.001 / (np.e - 1)])


async def test_on_cpu_a_chain_gives_the_bits_of_its_steps():
    async with hwrt.Runtime(hwrt.Config(fusion=False)) as rt:
        for number in range(30):
            chain, inputs = case("ElementwiseChain", number)
            # A long integer would make all of a chain float64, but only some of its steps.
            inputs = [x.astype(np.float32) if x.dtype.kind in "iu" and x.itemsize > 2 else x for x in inputs]
            whole = await rt.run(chain, *inputs, device="cpu")
            apart = await rt.run(lambda *symbols, chain=chain: chain.expand(*symbols), *inputs, device="cpu")
            np.testing.assert_array_equal(whole.output, apart.output, str(chain))


@pytest.mark.parametrize(
    ("steps", "dtype", "cause"),
    [
        ([], "float32", "from 1 to 12 steps"),
        ([(bricks.Floor(), 0)], "float32", "cannot be a step"),
        ([(Add(), 0, 1)], "float32", "not all known"),
        ([(Exp(), 0), (Tanh(), 0)], "float32", "not used"),
        ([(Add(), 0)], "float32", "was given 1"),
        ([(Add(), 0, 0)], "int32", "not floats"),
        ([Exp()], "float32", "a brick and the numbers"),
    ],
)
def test_steps_that_do_not_fit_are_refused(steps, dtype, cause):
    with pytest.raises(hwrt.InvalidInputError, match=cause):
        ElementwiseChain(steps).output_specs(Spec((3,), dtype))
