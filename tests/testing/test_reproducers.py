"""A case of any brick can be stored as a reproducer and checked again, also by a later version."""

import pytest

from hwrt import Spec, bricks
from hwrt.bricks.assertions import Evidence
from hwrt.checks import reproducer
from hwrt.testing.cases import CASES, Case, case
from hwrt.testing.checking import check
from hwrt.values.archive import write_archive
from support import noise


@pytest.mark.parametrize("name", CASES)
def test_a_reproducer_gives_back_its_brick_and_inputs(tmp_path, name):
    brick, inputs = case(name, 2)
    loaded = reproducer.load(reproducer.save(tmp_path, "cpu:0", Evidence(brick, tuple(inputs), ()), "why"))
    assert loaded.brick == brick
    assert [(Spec.of(x), x.tobytes()) for x in loaded.inputs] == [(Spec.of(x), x.tobytes()) for x in inputs]


X, WEIGHT, ZEROS = noise(3, 8), noise(8, 8), noise(3).astype(int) * 0
CACHE = [noise(1, 1, 8, 16), noise(1, 1, 16, 8), ZEROS, ZEROS, ZEROS[None]]
EARLIER = [
    ("products", bricks.GatedLinear(), {}, [X, WEIGHT, WEIGHT]),
    ("products", bricks.QkvProjection(), {}, [X, *[WEIGHT] * 3]),
    ("experts", bricks.TopKRouter(2), {"k": 2, "normalize": True}, [X]),
    ("experts", bricks.ExpertGatedLinear(), {}, [X, ZEROS[:, None], WEIGHT[None], WEIGHT[None]]),
    ("rotary", bricks.Rope(), {"pairs": "halves"}, [X, X[:, :4], X[:, 4:]]),
    ("paged_attention", bricks.PagedAttention(0.5), {"scale": 0.5}, [X, *CACHE]),
    ("ragged", bricks.RaggedAttention(2), {"heads": 2, "scale": None}, [X, X, X, ZEROS]),
]


@pytest.mark.parametrize(
    ("module", "brick", "fields", "inputs"), EARLIER, ids=[each[1].name for each in EARLIER]
)
async def test_a_reproducer_from_before_a_brick_moved_or_gained_parameters_still_runs(
    rt, tmp_path, module, brick, fields, inputs
):
    header = {"module": f"hwrt.bricks.{module}", "brick": brick.name, "fields": fields}
    write_archive(
        tmp_path / "old.hwrt", "reproducer", 1, header | {"device": "cpu:0", "reason": "why"}, inputs
    )
    loaded = reproducer.load(tmp_path / "old.hwrt")
    assert loaded.brick == brick
    await check(rt, "cpu", Case(loaded.brick, loaded.inputs))
