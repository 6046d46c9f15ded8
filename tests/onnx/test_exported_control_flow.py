"""What PyTorch writes for modules that look at values agrees with ONNX Runtime."""

import io
import warnings

import numpy as np
import pytest

from support.onnx_files import normal
from support.onnx_peer import assert_agrees

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch", reason="needs PyTorch: run `make oracles`")
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        yield torch


def exported(torch, module, example):
    """Return the file's bytes. Every axis of every input is dynamic."""
    file, inputs = io.BytesIO(), tuple(map(torch.from_numpy, example))
    axes = {f"x{at}": list(range(x.ndim)) for at, x in enumerate(example)}
    torch.onnx.export(module.eval(), inputs, file, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    return file.getvalue()


async def test_a_detector_with_a_threshold_and_suppression(rt, torch):
    class Suppress(torch.autograd.Function):
        @staticmethod
        def forward(context, boxes, scores):
            return torch.zeros(2, 3, dtype=torch.long)

        @staticmethod
        def symbolic(graph, boxes, scores):
            limits = (graph.op("Constant", value_t=torch.tensor([x])) for x in (20, 0.3, 0.5))
            return graph.op("NonMaxSuppression", boxes, scores, *limits, center_point_box_i=1)

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = torch.nn.Conv2d(3, 8, 4, 4), torch.nn.Conv2d(8, 7, 3, padding=1)
            self.refine = torch.nn.Linear(4, 4)

        def forward(self, image):
            cells = self.head(self.body(image).relu())[0].flatten(1).T
            boxes, scores = (
                torch.cat([cells[:, :2] * 20, cells[:, 2:4].exp() * 3], 1),
                (cells[:, 4:] * 9).sigmoid(),
            )
            is_likely = scores.max(1).values > 0.9
            boxes, scores = boxes[is_likely], scores[is_likely]
            _, label, at = Suppress.apply(boxes[None], scores.T[None]).unbind(1)
            best, order = scores[at, label].sort(descending=True)
            return self.refine(boxes[at][order]), best, label[order]

    images = [normal(1, 3, 32, 32), normal(1, 3, 64, 48), normal(1, 3, 8, 8), np.zeros((1, 3, 16, 16))]
    model = exported(torch, Detector(), images[:1])
    program = await assert_agrees(rt, model, [[x] for x in images])
    counts = [len(next(iter((await rt.run(program, x)).output.values()))) for x in images]
    assert counts[1] == 60 > counts[2] > counts[3] == 0


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
async def test_packed_sequences_of_unsorted_lengths(rt, torch, kind):
    class Packed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = getattr(torch.nn, kind)(6, 5, 2, batch_first=True, bidirectional=True)

        def forward(self, x, lengths):
            y, last = self.layers(
                torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
            )
            return torch.nn.utils.rnn.pad_packed_sequence(y, True)[0], last

    lengths = ([2, 7, 4], [1, 3], [9, 2, 12, 12, 5], [1])
    calls = [[normal(len(each), max(each), 6), np.array(each)] for each in lengths]
    await assert_agrees(rt, exported(torch, Packed(), calls[0]), calls)


async def test_a_scripted_greedy_search(rt, torch):
    class Search(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = torch.nn.Embedding(12, 8), torch.nn.Linear(8, 12)

        def forward(self, ids):
            states = []
            while ids.size(0) < 30 and bool(ids[-1] != 3):
                state = self.words(ids).sum(0).sin()
                if bool(state.sum() > 0):
                    state = state * -2
                states.append(state)
                ids = torch.cat([ids, self.head(state).argmax()[None]])
            return ids, torch.stack(states)

    calls = [[np.array(ids)] for ids in ([1, 5], [7], [2, 2, 9, 11], [0] * 29)]
    await assert_agrees(rt, exported(torch, torch.jit.script(Search()), calls[0]), calls)
