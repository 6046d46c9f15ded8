"""Each check of the kit can fail, and does so for the fault that it is about."""

import re
from functools import partial

import pytest

import hwrt
from hwrt import bricks, hardware, testing
from hwrt.testing import running
from hwrt.testing.contract import CONTRACT
from hwrt.values import dtypes
from support import broken

CHECKS = {check.name: check for check in CONTRACT}
SLOW = (
    broken.Hangs,
    broken.HoldsItsCaller,
    broken.LeavesAThread,
    broken.OnlyExpandsWhatItNames,
    broken.RunsOnTheLoop,
    broken.SkipsWhatItNames,
)


@pytest.fixture(autouse=True)
def _leave_nothing(monkeypatch):
    monkeypatch.setattr(dtypes, "_KNOWN", dict(dtypes._KNOWN))
    broken.threads_may_end.clear()
    yield
    broken.threads_may_end.set()


def target_with(part, timeout=10):
    return testing.Target("broken", backend=partial(broken.backend_with, part), cases=12, timeout=timeout)


def verdict_of(check, target):
    [verdict] = running.check_contract(target, [CHECKS[check]], lambda: None)
    return verdict


def test_every_check_has_a_backend_that_is_broken_for_it():
    assert set(CHECKS) <= {fault.check for fault in broken.FAULTS}


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(
            fault,
            id=f"{fault.check}-{fault.part.__name__}",
            marks=[pytest.mark.slow] * issubclass(fault.part, SLOW),
        )
        for fault in broken.FAULTS
    ],
)
def test_a_check_catches_its_fault(fault):
    target = target_with(fault.part, timeout=1 if fault.part is broken.Hangs else 20)
    try:
        with pytest.raises(Exception, match=fault.complaint):
            testing.test_conformance(target, fault.check)
    except pytest.skip.Exception as skip:
        pytest.fail(f"it was skipped: {skip}")


@pytest.mark.slow
def test_without_their_faults_they_pass():
    verdicts = running.check_contract(target_with(broken.Driver, 120), CONTRACT, lambda: None)
    assert [each for each in verdicts if each.outcome == "failed"] == []


def test_without_pytest_a_fault_is_a_verdict_and_what_is_not_claimed_is_skipped():
    check = "handles.freeing_twice_is_an_error"
    verdict = verdict_of(check, target_with(broken.FreesTwice))
    assert (verdict.outcome, verdict.detail) == (
        "failed",
        "freeing twice must raise DoubleFreeError, but succeeded",
    )
    assert verdict_of(check, target_with(broken.Driver)).outcome == "passed"
    assert verdict_of("routes.the_count_saturates", testing.Target("minimal")).outcome == "skipped"
    assert verdict_of("routes.the_count_saturates", testing.Target("absent")).outcome == "failed"


def test_a_kernel_that_ruins_its_device_does_not_fail_the_next():
    class Crashes(broken.Driver):
        def run(self, kernel, node, *buffers):
            if type(node.brick) is bricks.Tanh:
                raise hwrt.DeviceLostError("it fell off the bus")
            kernel(*buffers)

    crashed, following = running.check_kernels(target_with(Crashes), [bricks.Tanh, bricks.Abs], lambda: None)
    assert "it fell off the bus" in crashed.failures[0]
    assert (following.passed, following.failures) == (12, [])


def test_a_device_that_never_comes_back_keeps_what_was_found():
    class Burns(broken.Driver):
        is_burnt = False

        @classmethod
        def count(cls, options):
            return int(not cls.is_burnt)

        def run(self, *arguments):
            Burns.is_burnt = True
            raise hwrt.DeviceLostError("it smokes")

    burnt, following = running.check_kernels(target_with(Burns), [bricks.Tanh, bricks.Abs], lambda: None)
    assert "it smokes" in burnt.failures[0]
    assert "did not open again" in following.failures[0]


class Choosy(broken.Driver):
    operations = ("MatMul",)

    def declares(self):
        return {"precision": hwrt.DType.of("bfloat16"), "features": frozenset()}

    def supports(self, node):
        fits = all(x.dtype == "bfloat16" and x.ndim == 2 and x.shape[-1] % 8 == 0 for x in node.input_specs)
        return None if type(node.brick) is bricks.MatMul and fits else "it takes bfloat16 tiles only"


class OnlySoftmax(broken.Driver):
    operations = ("Softmax",)

    def declares(self):
        return {"features": frozenset({"ragged"})}

    def supports(self, node):
        return None if type(node.brick) is bricks.Softmax else "it has one kernel"


@pytest.mark.slow
@pytest.mark.parametrize(("driver", "brick"), [(Choosy, bricks.MatMul), (OnlySoftmax, bricks.Softmax)])
def test_a_sound_device_with_one_odd_kernel_passes(driver, brick):
    target = target_with(driver, 120)
    assert [
        each for each in running.check_contract(target, CONTRACT, lambda: None) if each.outcome == "failed"
    ] == []
    [outcome] = running.check_kernels(target, [brick], lambda: None)
    assert (outcome.passed >= 4, outcome.failures) == (True, [])


def test_a_target_that_cannot_work_is_refused():
    backend = hardware.DriverBackend("broken", "1", broken.Driver)
    for options, complaint in (({"backend": backend}, "a function"), ({"cases": 0}, "above 0")):
        with pytest.raises(hwrt.InvalidInputError, match=re.escape(complaint)):
            testing.Target("broken", **options)
