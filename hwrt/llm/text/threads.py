"""Share the runtime's threads between texts, so that long ones never hold up short ones."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import anyio
import numpy as np

from hwrt import Limiter, Runtime, RuntimeStateError

T = TypeVar("T")

_SIZE_CLASSES = (1 << 13, 1 << 16, 1 << 19)
"""The most characters of a short text, and of each class of longer ones but the last."""
_ITEM_CHARACTERS = 32
"""A message, or a value in one, takes about as much work as this many characters."""
_queues = WeakKeyDictionary[Runtime, list[Limiter]]()


class TextThreads:
    """Runs one model's tokenizing. A text waits only for texts of about its own size.

    A model's short texts take two threads at most. Each class of longer ones has one thread for all the
    models of a runtime. That leaves threads for the answers under way.
    """

    def __init__(self, rt: Runtime) -> None:
        self._rt, self._short = rt, Limiter(2)
        self._long = _queues.setdefault(rt, [Limiter(1) for _ in _SIZE_CLASSES])

    async def run(self, function: Callable[[], T], prompt: object) -> T:
        """Call a blocking function whose work grows with the size of `prompt`."""
        if size_class := bisect_left(_SIZE_CLASSES, _size(prompt)):
            return await self._run_long(function, self._long[size_class - 1])
        async with self._short:
            return await self._rt.to_thread(function)

    async def _run_long(self, function: Callable[[], T], queue: Limiter) -> T:
        """Run a long text's work in its size class.

        A cancelled caller returns at once, but the next text must wait until the thread is free.
        """
        results, errors, done = list[T](), list[Exception](), anyio.Event()

        async def work() -> None:
            try:
                results.append(await self._rt.to_thread(function))
            except Exception as error:
                errors.append(error)
            finally:
                queue.release()
                done.set()

        await queue.acquire()
        try:
            self._rt.start_soon(work)
        except BaseException:
            queue.release()
            raise
        await done.wait()
        if results:
            return results[0]
        raise errors.pop() if errors else RuntimeStateError("the runtime closed while a text was tokenised")


def _size(prompt: object) -> int:
    """Estimate a prompt's work, in characters. Counting stops at the last size class."""
    if isinstance(prompt, np.ndarray):
        return prompt.size
    if isinstance(prompt, list | tuple | range) and prompt and isinstance(prompt[0], int | np.integer):
        return len(prompt)
    size, pending = 0, list[Any]([prompt])
    while pending and size <= _SIZE_CLASSES[-1]:
        value = pending.pop()
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, list | tuple | Mapping):
            size += _ITEM_CHARACTERS * len(value)
            if size <= _SIZE_CLASSES[-1]:
                pending += value.values() if isinstance(value, Mapping) else value
    return size
