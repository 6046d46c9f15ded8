"""Graphs drawn at random from masks, computed sizes, branches, loops and sequences, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from support.onnx_files import parse
from support.onnx_peer import assert_agrees

pytestmark = pytest.mark.slow

CONSTANTS = {f"i{n}": np.array(n) for n in range(5)} | {"at0": np.array([0]), "yes": np.array(True)}
CONSTANTS |= {"seven": np.float32(7), "pair": np.float32([1, -2])}
STEPS = {
    "vector": [
        "{o} = Neg({vector})",
        "{o}a = Concat<axis = 0>({vector}, {vector2})  {o}b = Unsqueeze(i4, at0)"
        "  {o} = Slice({o}a, at0, {o}b)",
        "{o} = Concat<axis = 0>({vector}, pair)",
        "{o}a = Cast<to = 1>({count})  {o}b = Add({vector}, {o}a)  {o} = Mod<fmod = 1>({o}b, seven)",
        "{o}a = Cast<to = 1>({count})  {o}b = Less({vector}, {o}a)  {o} = Compress({vector}, {o}b)",
        "{o}a = NonZero({vector})  {o}b = Transpose({o}a)  {o} = GatherND({vector}, {o}b)",
        "{o}a = Unsqueeze({count}, at0)  {o} = Slice({vector}, at0, {o}a)",
        "{o}a = Range(i0, {count}, i1)  {o} = Cast<to = 1>({o}a)",
        "{o}a = Unsqueeze({count}, at0)  {o} = Expand(seven, {o}a)",
        "{o}a = Shape({vector})  {o} = ConstantOfShape<value = float[1] {{2}}>({o}a)",
        "{o}a = Size({vector})  {o}b = Min({o}a, {count})  {o}c = Unsqueeze({o}b, at0)"
        "  {o}, {o}d = TopK({vector}, {o}c)",
        "{o} = Identity({vector})",
        "{o} = ConcatFromSequence<axis = 0>({sequence})",
        "{o}a = SequenceLength({sequence})  {o}b = Mod({count}, {o}a)  {o} = SequenceAt({sequence}, {o}b)",
    ],
    "count": [
        "{o}a = Size({vector})  {o} = Mod({o}a, i4)",
        "{o}a = ReduceSum<keepdims = 0>({vector})  {o}b = Cast<to = 7>({o}a)  {o} = Mod({o}b, i4)",
        "{o}a = Add({count}, {count2})  {o} = Mod({o}a, i3)",
        "{o}a = SequenceLength({sequence})  {o} = Mod({o}a, i4)",
    ],
    "sequence": [
        "{o} = SequenceConstruct({vector}, {vector2})",
        "{o} = SequenceInsert({sequence}, {vector})",
        "{o}a = Mod({count}, i2)  {o} = SequenceInsert({sequence}, {vector}, {o}a)",
        "{o}a = Concat<axis = 0>({vector}, pair)  {o} = SplitToSequence({o}a, i2)",
    ],
}
TYPES = {"vector": "float[?]", "count": "int64", "sequence": "seq(float[?])"}
KINDS = ["vector"] * 4 + ["count"] * 2 + ["sequence"]


class Writer:
    """Writes graphs over small whole numbers, so that no rounding decides a branch."""

    def __init__(self, seed):
        self.draw, self.names = np.random.default_rng(seed), (f"v{n}_" for n in itertools.count())

    def pick(self, names):
        return names[-min(self.draw.geometric(0.4), len(names))]

    def nodes(self, scope, count, depth):
        lines = []
        for _ in range(count):
            kind, name = self.draw.choice(KINDS), next(self.names)
            operands = {each + end: self.pick(scope[each]) for each in TYPES for end in ("", "2")}
            if depth and self.draw.random() < 0.25:
                lines.append(
                    self.draw.choice([self.branch, self.loop])(scope, kind, name, operands, depth - 1)
                )
            else:
                lines.append(self.draw.choice(STEPS[kind]).format(o=name, **operands))
            scope[kind].append(name)
        return "\n".join(lines)

    def body(self, scope, kind, depth, **inputs):
        scope = {each: [*names, *inputs.get(each, ())] for each, names in scope.items()}
        nodes, result = self.nodes(scope, self.draw.integers(0, 5), depth), next(self.names)
        return f"{TYPES[kind]} {result}) {{ {nodes}  {result} = Identity({scope[kind][-1]})"

    def branch(self, scope, kind, name, operands, depth):
        first, second = (self.body(scope, kind, depth) for _ in range(2))
        return f"""{name}c = Less({operands["count"]}, i2)
            {name} = If({name}c) <then_branch = a () => ({first} }}, else_branch = b () => ({second} }}>"""

    def loop(self, scope, kind, name, operands, depth):
        inputs = {"count": [f"{name}at"]}
        inputs.setdefault(kind, []).append(f"{name}old")
        again = self.draw.choice([f"Identity({name}on)", f"Less({name}at, {operands['count2']})"])
        return f"""{name} = Loop({self.draw.choice([operands["count"], "i2"])}, yes, {operands[kind]}) <
            body = each (int64 {name}at, bool {name}on, {TYPES[kind]} {name}old)
            => (bool {name}again, {self.body(scope, kind, depth, **inputs)}  {name}again = {again} }}>"""

    def model(self):
        scope = {"vector": ["pair", "x"], "count": ["i3", "k"], "sequence": ["start"]}
        nodes = self.nodes(scope, 14, 2)
        outputs = [f"{TYPES[kind]} {name}" for kind in ("vector", "count") for name in scope[kind][2:][-3:]]
        head = f"g (float[n] x, int64 k) => ({', '.join(outputs)})"
        return parse(f"{head} {{ start = SequenceConstruct(x, pair)  {nodes} }}", **CONSTANTS)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= 10)) for seed in range(200)]
)
async def test_a_drawn_graph_agrees_with_onnx_runtime(rt, seed):
    writer = Writer(seed)
    calls = [[writer.draw.integers(-3, 4, n), writer.draw.integers(4)] for n in (3, 5, 1, 8, 4)]
    await assert_agrees(rt, writer.model(), calls, ["cpu"])
