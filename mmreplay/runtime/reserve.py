"""Address space that is never touched, kept so that what a writer holds can still be committed once memory runs out."""

import mmap
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

# What any commit may need: room to encode all that the worker's queue holds, and for one patch and the manifest.
_BASE_BYTES = 96 << 20
_LEAST_GROWTH = 8 << 20


def _claim(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error


def has_room(size: int) -> bool:
    """Whether this many more bytes could be allocated now."""
    try:
        _claim(size).close()
    except MemoryError:
        return False
    return True


class Reserve:
    def __init__(self) -> None:
        self._regions: list[mmap.mmap] = []
        self._was_given_up = False

    @property
    def is_held(self) -> bool:
        return bool(self._regions)

    @property
    def is_in_use(self) -> bool:
        """Whether the memory that is free is for the next commit alone, as it is not before the first ``keep``."""
        return self._was_given_up and not self.is_held

    def keep(self, more_bytes: int) -> None:
        """Hold the usual amount and this much more. Raises MemoryError, and then still holds what it did."""
        lacking = _BASE_BYTES + more_bytes - sum(map(len, self._regions))
        if lacking > 0:
            self._regions.append(_claim(lacking + max(_LEAST_GROWTH, more_bytes // 4)))

    def check(self) -> None:
        """Before taking more memory in a call that began with ``keep``, since the worker may have run out meanwhile."""
        if self.is_in_use:
            raise MemoryError

    def give_up(self) -> None:
        self._was_given_up = True
        self._regions = []

    def give_up_if_needed(self) -> None:
        """Before a commit. It is better not to run out at all, since compiled libraries may not survive that."""
        if self.is_held and not has_room(sum(map(len, self._regions))):
            self.give_up()

    def run(self, work: Callable[[], Result]) -> Result:
        """Do work that can be repeated. If memory runs out, give up the reserve and try once more."""
        try:
            return work()
        except MemoryError:
            self.give_up()
        return work()
