"""A cached property for objects that threads share.

On Python 3.11, ``functools.cached_property`` holds one lock for all instances. The collector can close a dropped buffer
inside it, and the close waits for a writer's thread that needs the same lock.

That version also makes an object's ``__dict__`` only when it is first asked for, and may collect meanwhile. If another
thread gets its turn there and asks too, two dicts own the same values, and a later collection crashes the process. So
never call ``vars`` on a shared object, unless its class has one of these properties.
"""

from collections.abc import Callable
from typing import Any


def _new_with_dict(cls: type, *args: Any, **options: Any) -> Any:
    instance: Any = object.__new__(cls)
    vars(instance)  # while no other thread can know of it
    return instance


class cached_property:
    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __set_name__(self, owner: Any, name: str) -> None:
        owner.__new__ = staticmethod(_new_with_dict)

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self
        value = self._compute(instance)
        return vars(instance).setdefault(self._compute.__name__, value)  # Threads that race all get the first value.
