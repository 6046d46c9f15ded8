"""`consume_and_validate` fails closed."""

from dataclasses import replace

import numpy as np
import pytest

from hwrt.routes import HotSet, Reason, RouteSnapshot, WholeBank, consume_and_validate
from hwrt.routes.snapshot import device_number

HEADER = {"epoch": 3, "request": 9, "device": device_number("cpu:0"), "overflow": 0, "poison": 0, "count": 4}


def snapshot(bitmap=(0b101, 0b10), changes=None, **header):
    """Two rows that went to experts 0, 2 and 33 of 34."""
    words = (np.array(each, np.uint32) for each in (list((HEADER | header).values()), bitmap))
    return replace(RouteSnapshot(*words, experts=34, k=2), **changes or {})


def decide(found):
    return consume_and_validate(found, request=9, device="cpu:0", epoch=3)


CAUSES = {
    Reason.HEADER_LENGTH: snapshot(seventh=0),
    Reason.BITMAP_LENGTH: snapshot([0b101]),
    Reason.K_OUT_OF_RANGE: snapshot(changes={"k": 0}),
    Reason.POISON: snapshot(poison=1),
    Reason.OVERFLOW: snapshot(overflow=1),
    Reason.DEVICE: snapshot(device=device_number("cuda:0")),
    Reason.REQUEST: snapshot(request=8),
    Reason.EPOCH: snapshot(epoch=2),
    Reason.STRAY_BITS: snapshot([0b101, 0b100]),
    Reason.PARTIAL_ROW: snapshot(count=5),
    Reason.COUNT_TOO_LOW: snapshot(count=2),
    Reason.NO_EXPERT: snapshot([0, 0]),
    Reason.TOO_FEW_EXPERTS: snapshot([1, 0]),
    Reason.COUNTS_DISAGREE: snapshot(changes={"counts": np.bincount([0, 2, 33])}),
    Reason.INCOMPLETE: snapshot(changes={"is_complete": False}),
    Reason.EMPTY: snapshot([0, 0], count=0),
}


def test_a_sound_record_gives_its_experts():
    assert snapshot().routed_experts() == [0, 2, 33]
    assert decide(snapshot()) == HotSet(frozenset({0, 2, 33}))
    assert decide(snapshot(changes={"counts": np.bincount([0, 2, 2, 33])})) == decide(snapshot())


@pytest.mark.parametrize("reason", [each for each in Reason if each is not Reason.UNREADABLE])
def test_each_fault_fails_closed(reason):
    assert decide(CAUSES[reason]) == WholeBank(reason)


def test_of_several_faults_the_first_in_order_is_named():
    faults = {"poison": 1, "overflow": 1, "device": 0, "request": 0, "epoch": 0, "count": 5}
    for reason in ("POISON", "OVERFLOW", "DEVICE", "REQUEST", "EPOCH", "PARTIAL_ROW"):
        assert decide(snapshot(**faults)).reason is Reason[reason]
        del faults[next(iter(faults))]
