"""The hooks that users have attached, and which programs each one applies to."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from hwrt.runs.run import RunHook


@dataclass(frozen=True, eq=False)
class ProgramKey:
    """Stands for one program, without keeping its plans alive."""

    work: Callable[..., object]
    """The brick or function that the program was made from."""

    @cached_property
    def work_key(self) -> Hashable:
        """Equal for equal work. A brick that can change, or that holds arrays, is equal only to itself."""
        try:
            hash(self.work)
        except TypeError:
            return id(self.work)
        return self.work


class Attachment:
    """What `rt.attach` returns. `close()`, or the end of a `with` block, detaches the hook."""

    def __init__(self, owner: "Attachments", hook: RunHook, target: ProgramKey, is_any_program: bool) -> None:
        self.hook, self.target = hook, target
        self._owner, self._is_any_program = owner, is_any_program

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Later calls no longer see the hook. Those that have been admitted still do."""
        if self in self._owner.attached:
            self._owner.attached.remove(self)

    @property
    def is_compiling(self) -> bool:
        """Whether a program that the hook applies to is being captured or warmed."""
        return any(map(self.applies_to, self._owner.compiling))

    def applies_to(self, program: ProgramKey) -> bool:
        return program is self.target or (self._is_any_program and program.work_key == self.target.work_key)


class Attachments:
    """All hooks that are attached in one runtime."""

    def __init__(self) -> None:
        self.attached: list[Attachment] = []
        self.compiling: list[ProgramKey] = []
        self.added = 0
        """The count of hooks that have ever been attached. The fast path skips hooks, and watches this."""

    def add(self, attachment: Attachment) -> Attachment:
        self.attached.append(attachment)
        self.added += 1
        return attachment

    def hooks_of(self, program: ProgramKey) -> list[RunHook]:
        return [each.hook for each in self.attached if each.applies_to(program)]

    def overlapping(self, new: Attachment) -> list[RunHook]:
        """Return the hooks that would see some of the same runs as `new`."""
        return [x.hook for x in self.attached if x.applies_to(new.target) or new.applies_to(x.target)]
