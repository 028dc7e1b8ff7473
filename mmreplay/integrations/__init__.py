"""mmreplay in other libraries. Each module needs the extra of the same name, and is imported when first used."""

from importlib import import_module
from types import ModuleType

__all__ = ["gymnasium", "jax", "ray", "sb3", "torch", "torchrl"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
