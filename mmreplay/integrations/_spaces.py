"""Gymnasium spaces as fields: which can be stored, their values as arrays, and whether a store has room for them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from mmreplay.errors import ArgumentError, FieldError
from mmreplay.values import casting, trees
from mmreplay.values.schema import Schema

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Field:
    """A field whose values come from a space. A Tuple's parts get the keys "0", "1" and so on."""

    def __init__(self, name: str, space: Any) -> None:
        self._name, self._space = name, space
        self.leaves: dict[trees.Path, tuple[np.dtype, tuple[int, ...]]] = {}
        self._collect((name,), space)

    def _collect(self, path: trees.Path, space: Any) -> None:
        if isinstance(space, _ARRAYS):
            self.leaves[path] = casting.as_dtype(space.dtype, trees.label(path)), tuple(space.shape or ())
        elif isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
            for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
                self._collect((*path, str(key)), part)
        else:
            raise ArgumentError(
                f"{trees.label(path)}: got the space {space!r:.80}, expected a Box, Discrete, MultiDiscrete or "
                "MultiBinary, or a Dict or Tuple of them. Wrap the environment so that it has one"
            )

    def arrays(self, value: Any, envs: int | None = None) -> Any:
        """A copy of ``value`` in the space's dtypes and shapes, behind an axis of ``envs`` if given. Floats round."""
        return self._convert((self._name,), self._space, value, () if envs is None else (envs,))

    def as_they_are(self, value: Any, envs: int) -> Any:
        """As ``arrays``, with no copy of an array that needs no change."""
        dtype, shape = self.leaves.get((self._name,), (None, ()))
        fits = type(value) is np.ndarray and value.dtype == dtype and value.shape == (envs, *shape)
        return value if fits else self.arrays(value, envs)

    def _convert(self, path: trees.Path, space: Any, value: Any, lead: tuple[int, ...]) -> Any:
        if path in self.leaves:
            return _array(trees.label(path), value, *self.leaves[path], lead)
        keys: list[Any]
        if isinstance(space, spaces.Dict):
            keys, fits = list(space), isinstance(value, Mapping) and value.keys() == space.keys()
        else:
            keys, fits = list(range(len(space))), isinstance(value, Sequence | np.ndarray) and len(value) == len(space)
        if not fits:
            got = f"the keys {list(value)}" if isinstance(value, Mapping) else f"{value!r:.80}"
            raise FieldError(f"{trees.label(path)}: got {got}, but its space has the parts {keys}")
        return {str(key): self._convert((*path, str(key)), space[key], value[key], lead) for key in keys}

    def check_stored(self, root: Path, schema: Schema | None) -> None:
        """Refuse a store that holds this field in other shapes, or in dtypes that cannot hold the space's."""
        if schema is None:
            return
        stored = {leaf.path: (leaf.dtype, leaf.shape) for leaf in schema.under(self._name)}
        for path in {**self.leaves, **stored}:
            mine, theirs = self.leaves.get(path), stored.get(path)
            if mine and theirs and mine[1] == theirs[1] and (mine[0].kind == "f") == (theirs[0].kind == "f"):
                continue  # Each value is checked when it is added.
            wanted, found = ("none" if leaf is None else f"{leaf[0]} {leaf[1]}" for leaf in (mine, theirs))
            raise FieldError(
                f"{trees.label(path)}: the environment's space has {wanted}, but {root} has {found}. "
                "Choose another path, or the environment that the store was made with"
            )


def _array(label: str, value: Any, dtype: np.dtype, shape: tuple[int, ...], lead: tuple[int, ...]) -> np.ndarray:
    array = casting.as_array(value, label)
    if array.shape != lead + shape:
        if casting.squeezed(array.shape) != casting.squeezed(lead + shape):
            raise FieldError(f"{label}: got shape {array.shape}, but its space calls for {lead + shape}")
        array = array.reshape(lead + shape)
    result, lost = casting.cast(array, dtype, rounds=True)
    if lost is not None:
        raise FieldError(f"{label}: got the {array.dtype} value {lost[0]}, which its space's {dtype} cannot hold")
    return result.copy()
