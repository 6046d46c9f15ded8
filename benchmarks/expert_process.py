"""A model in a process of its own, which times what it is asked to do. Linux only.

Several can be open at once and take turns, and each has its own peak resident size and count of bytes read.
"""

import asyncio
import hashlib
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import disk_reads
import numpy as np
from route_policies import TEXT, joined

import hwrt
from hwrt.llm.model import Model
from hwrt.routes.disk_rate import largest_file

PREFILL_TOKENS = 512
_READ_TOLERANCE, _OTHER_READS = 0.02, 32 << 20
"""A process may read a little that is no expert, and a read ahead may still be under way."""


@dataclass(frozen=True)
class Timing:
    """The decode steps of one answer, or one prefill. Without an expert cache the counts are 0."""

    tokens: int
    seconds: float
    digest: str
    """Of the bits of its tokens and log-probabilities."""
    hits: int = 0
    misses: int = 0
    bytes_read: int = 0
    device_bytes: int = 0
    """What the system says that the process read from block devices meanwhile."""
    stalled_s: float = 0.0
    slots: float = 0.0
    """In all layers together, as a mean over the tokens."""
    expert_bytes: int = 0
    prompt: Sequence[int] = ()
    answer: Sequence[int] = ()
    disk_rate: float = 0.0
    """Measured right afterwards."""

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    @property
    def missed_per_token(self) -> float:
        """Unlike `bytes_read`, this leaves out what was read ahead in vain."""
        return self.misses * self.expert_bytes / self.tokens

    @property
    def disk_bound(self) -> float:
        """The tokens a second at which the disk could deliver the misses."""
        return self.disk_rate / self.missed_per_token if self.misses else float("inf")


class Status(NamedTuple):
    peak: int
    device_bytes: int
    rows_per_pass: int
    expert_memory: int = 0
    all_experts: int = 0
    policy: str = ""


class ModelProcess:
    """The parent's side. It stops the benchmark if the experts that were read did not come from a disk."""

    def __init__(self, child: "subprocess.Popen[str]", cache_dir: Path, started: float) -> None:
        self._child, self._cache_dir = child, cache_dir
        self.at_start = self.status()
        self.start_s = time.perf_counter() - started
        """From starting the process until its model was loaded."""

    def status(self) -> Status:
        return Status(*self._call("status"))

    def answer(self, prompt: str | list[int], tokens: int, **sampling: Any) -> Timing:
        """Answer a user's message, or continue token ids."""
        return self._timed("answer", prompt=prompt, tokens=tokens, **sampling)

    def prefill(self, tokens: list[int] | None = None) -> Timing:
        """Pass the tokens, by default the first of the test text, into an empty KV cache."""
        return self._timed("prefill", tokens=tokens)

    def record(self, answers: Sequence[Timing], path: Path) -> Path:
        """Save the routes of the answers' decode steps."""
        self._call("record", answers=[(each.prompt, each.answer) for each in answers], path=str(path))
        return path

    def _timed(self, name: str, **arguments: Any) -> Timing:
        if not self.at_start.all_experts:
            return Timing(**self._call(name, **arguments))
        if (packed := largest_file(self._cache_dir.rglob("*"))) is None:
            raise SystemExit(f"the experts were not packed into {self._cache_dir}")
        disk_reads.require_uncached(packed)
        timing = Timing(**self._call(name, **arguments))
        disk_rate = disk_reads.best_rate(packed, timing.expert_bytes)
        disk_reads.require_uncached(packed)
        excess, tolerance = timing.device_bytes - timing.bytes_read, _READ_TOLERANCE * timing.bytes_read
        # The dense weights are mapped, so the system may have had to read them too.
        dense = sum(file.stat().st_size for file in packed.parent.iterdir() if file != packed)
        if not -tolerance <= excess <= tolerance + dense + _OTHER_READS:
            raise SystemExit(
                f"the expert cache reports {timing.bytes_read:,} bytes read in one {name}, "
                f"but its process read {timing.device_bytes:,} from block devices"
            )
        return replace(timing, disk_rate=disk_rate)

    def _call(self, name: str, **arguments: Any) -> Any:
        assert self._child.stdin and self._child.stdout
        print(json.dumps([name, arguments]), file=self._child.stdin, flush=True)
        if not (reply := self._child.stdout.readline()):
            raise SystemExit(f"the model's process ended with status {self._child.wait()}")
        return json.loads(reply)


@contextmanager
def model_process(
    path: Path, cache_dir: Path, *, limit: int | None = None, expert_memory: int | None = None
) -> Iterator[ModelProcess]:
    """Load a model on `cpu`. `limit` is `device.memory_limit.cpu`."""
    config = {"cache_dir": str(cache_dir)} | ({"device": {"memory_limit": {"cpu": limit}}} if limit else {})
    command = [sys.executable, __file__, json.dumps([str(path), config, expert_memory])]
    started = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        yield ModelProcess(child, cache_dir, started)


class _Worker:
    """The child's side. Each public method returns what JSON can hold."""

    def __init__(self, model: Model) -> None:
        self._model = model

    async def status(self) -> Status:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        experts = self._model.activity().experts
        sizes = (experts.memory, experts.total_bytes, experts.policy) if experts else (0, 0, "")
        return Status(peak, disk_reads.device_bytes(), self._model.decoder.layout.max_rows, *sizes)

    async def answer(self, prompt: str | list[int], tokens: int, **sampling: Any) -> dict[str, Any]:
        model = self._model
        ids = await model.tokenize(
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        before, first, slots = self._counts("prefill", "decode"), None, []
        decode_before = self._counts("decode")
        generation = model.generate(ids, max_tokens=tokens, **sampling)
        async for _ in generation:
            last = time.perf_counter()
            first = first or last
            slots.append(self._slots())
        if first is None or len(generation.tokens) < 2:
            raise SystemExit("the answer ended before its first decode step")
        counts, whole = self._since(decode_before, "decode"), self._since(before, "prefill", "decode")
        # The system's count cannot be split at the first token, as the next step has begun by then.
        counts["device_bytes"] -= whole["bytes_read"] - counts["bytes_read"]
        return counts | {
            "tokens": len(generation.tokens) - 1,
            "seconds": last - first,
            "digest": _digest(np.array([generation.tokens, generation.logprobs], np.float64)),
            "slots": statistics.fmean(slots),
            "prompt": ids,
            "answer": generation.tokens,
        }

    async def prefill(self, tokens: list[int] | None) -> dict[str, Any]:
        tokens = tokens or (await self._model.tokenize(TEXT.read_text(encoding="utf-8")))[:PREFILL_TOKENS]
        before, start = self._counts("prefill"), time.perf_counter()
        logprobs = await self._model.next_logprobs(tokens)
        seconds = time.perf_counter() - start
        figures = {"tokens": len(tokens), "seconds": seconds, "slots": self._slots()}
        return self._since(before, "prefill") | figures | {"digest": _digest(logprobs)}

    async def record(self, answers: list[tuple[list[int], list[int]]], path: str) -> None:
        """On `cpu` a token has the same routes in any chunking, so the answers need not be decoded again."""
        windows = []
        for prompt, answer in answers:
            async with self._model.routes(trace=len(prompt + answer)) as recorder:
                await self._model.score(prompt + answer)
                window = await recorder.window()
            trace = window.trace
            assert trace is not None
            decoded = np.isin(trace.position, range(len(prompt), len(prompt + answer) - 1))
            assert decoded.sum() == (len(answer) - 1) * len(window.routers)
            columns: dict[str, Any] = {name: column[decoded] for name, column in trace.columns.items()}
            windows.append(replace(window, trace=replace(trace, **columns)))
        joined(windows).save(path)

    def _slots(self) -> int:
        experts = self._model.activity().experts
        return experts.slots if experts else 0

    def _counts(self, *kinds: str) -> dict[str, Any]:
        experts = self._model.activity().experts
        traffic = [getattr(experts, kind) for kind in kinds if experts]
        names = "hits", "misses", "bytes_read", "stalled_s"
        totals = {name: sum(getattr(each, name) for each in traffic) for name in names}
        return totals | {"device_bytes": disk_reads.device_bytes()}

    def _since(self, before: dict[str, Any], *kinds: str) -> dict[str, Any]:
        experts = self._model.activity().experts
        counts = {name: count - before[name] for name, count in self._counts(*kinds).items()}
        return counts | {"expert_bytes": experts.memory // experts.slots if experts else 0}


def _digest(array: hwrt.Array) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


async def _serve(path: str, config: dict[str, Any], expert_memory: int | None) -> None:
    async with hwrt.Runtime(hwrt.Config(**config)) as rt:
        model = await hwrt.llm.load(rt, path, device="cpu", expert_memory=expert_memory, progress=False)
        worker = _Worker(model)
        while line := await asyncio.to_thread(sys.stdin.readline):
            name, arguments = json.loads(line)
            print(json.dumps(await getattr(worker, name)(**arguments)), flush=True)


if __name__ == "__main__":
    asyncio.run(_serve(*json.loads(sys.argv[1])))
