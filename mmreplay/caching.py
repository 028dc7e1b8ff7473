"""A cached property without a lock.

On Python 3.11, ``functools.cached_property`` holds one lock for all instances. The collector can close a dropped buffer
inside it, and the close waits for a writer's thread that needs the same lock.
"""

from collections.abc import Callable
from typing import Any


class cached_property:
    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else vars(instance).setdefault(self._compute.__name__, self._compute(instance))
