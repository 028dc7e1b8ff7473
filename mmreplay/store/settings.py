"""What the caller declares about a store's fields, and the schema that follows from that and the first step."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError, FieldError
from mmreplay.fields import choices, kind_for
from mmreplay.runtime import limits
from mmreplay.values import casting, checks, trees
from mmreplay.values.schema import FLAGS, Leaf, Schema, leaves_of

_NUMBERS = ("reward", *FLAGS)  # These cannot be text.


def _lookup(setting: Any, keys: trees.Path, default: Any) -> Any:
    """The setting for a leaf. One given for a dict applies to every leaf below it."""
    for key in keys:
        if not isinstance(setting, dict):
            break
        setting = setting.get(key, default)
    return default if isinstance(setting, dict) else setting


def _normalise(name: str, setting: Any, check: Any) -> Any:
    if not isinstance(setting, Mapping):
        return check(name, setting)
    leaves = trees.walk(setting, (name,)) if setting else ()
    return trees.build((path[1:], check(trees.label(path), value)) for path, value in leaves)


@dataclass(frozen=True)
class Settings:
    """Each is one value, or a nested dict of them by key."""

    frame_stack: Any
    stack_axis: Any
    dtypes: dict[str, Any]
    codecs: Any = None  # for the fields that are yet to come: each stored array has its own

    @classmethod
    def checked(cls, frame_stack: Any = 1, stack_axis: Any = 0, dtypes: Any = None, codecs: Any = None) -> Settings:
        if not isinstance(dtypes, Mapping | None):
            raise ArgumentError(f"dtypes: got {dtypes!r}, expected a dict such as {{'action': 'float32'}}")
        dims = limits.DIMENSIONS
        settings = cls(
            _normalise("frame_stack", frame_stack, lambda name, k: checks.whole(name, k, 1, limits.STACK)),
            _normalise("stack_axis", stack_axis, lambda name, axis: checks.whole(name, axis, -dims, dims - 1)),
            _normalise("dtypes", dtypes or {}, lambda name, dtype: casting.as_dtype(dtype, name).name),
            choices.checked(codecs),
        )
        if settings.dtypes.get("next_obs", settings.dtypes.get("obs")) != settings.dtypes.get("obs"):
            raise ArgumentError("dtypes: next_obs always has the dtype of obs. Declare that of obs")
        for flag in FLAGS:
            if settings.dtypes.get(flag, "bool") != "bool":
                raise ArgumentError(f"dtypes: got {settings.dtypes[flag]} for {flag}, which is always bool")
        return settings

    def infer(self, fields: Mapping[str, Any], added: Sequence[Leaf], *, batched: bool) -> Schema:
        """The schema of a store whose first add has these fields, and which was given the ``added`` ones before."""
        return self._spelled_out([*leaves_of(fields), *(leaf.path for leaf in added)])._infer(fields, added, batched)

    def _spelled_out(self, paths: list[trees.Path]) -> Settings:
        in_obs = [path[1:] for path in paths if path[0] == "obs" and path[1:]]
        stack, axis = (trees.spelled_out(setting, in_obs) for setting in (self.frame_stack, self.stack_axis))
        return Settings.checked(stack, axis, trees.spelled_out(self.dtypes, paths))

    def _infer(self, fields: Mapping[str, Any], added: Sequence[Leaf], batched: bool) -> Schema:
        leaves, names = [replace(x, rounds=bool(self._declared(x.path))) for x in added], {x.name for x in added}
        for path, value in leaves_of(fields).items():
            if path[0] == "next_obs" or any(leaf.path == path for leaf in added):
                continue
            _check_apart(path, added)
            dtype, shape = self._describe(path, value, batched)
            leaf = Leaf(path, dtype, shape, _unused_name(path, names), "", self._declared(path) is not None)
            leaf.check_size()
            stack, axis = self._stacking(leaf)
            leaves.append(replace(leaf, kind=kind_for(leaf, leaves), stack=stack, axis=axis))
        schema = Schema(leaves, "next_obs" in fields)
        self._check_all_apply(schema)
        return schema

    def reconcile(self, schema: Schema) -> Schema:
        """A stored schema with any newly declared dtypes marked. Refuses settings that contradict it."""
        return self._spelled_out(list(schema.by_path))._reconcile(schema)

    def _reconcile(self, schema: Schema) -> Schema:
        for leaf in schema.stored:
            try:
                agrees = self._stacking(leaf) == (leaf.stack, leaf.axis)
            except FieldError:
                agrees = False
            if not agrees:
                raise ArgumentError(
                    f"got frame_stack={self.frame_stack}, stack_axis={self.stack_axis}, but the store holds "
                    f"{leaf.label} with frame_stack={leaf.stack}, stack_axis={leaf.axis}. Pass those, or another path"
                )
            if self._declared(leaf.path) not in (None, leaf.dtype.name) and leaf.dtype != casting.TEXT:
                raise ArgumentError(
                    f"dtypes: got {self._declared(leaf.path)} for {leaf.label}, but the store holds {leaf.dtype}, "
                    "and a store's dtypes never change"
                )
        self._check_all_apply(schema)
        marked = [replace(leaf, rounds=leaf.rounds or bool(self._declared(leaf.path))) for leaf in schema.stored]
        return Schema(marked, schema.has_next)

    def _declared(self, path: trees.Path) -> str | None:
        return _lookup(self.dtypes, path, None)

    def _describe(self, path: trees.Path, value: Any, batched: bool) -> tuple[np.dtype, tuple[int, ...]]:
        array = (casting.as_array if path[0] in _NUMBERS else casting.as_values)(value, trees.label(path))
        if array.dtype == casting.TEXT:
            return array.dtype, array.shape[batched:]
        if path[0] in FLAGS:
            if len(path) > 1:
                raise FieldError(f"{path[0]}: got a dict, expected one flag a step. Keep further flags in extras")
            return np.dtype(bool), ()
        dtype = np.dtype(self._declared(path) or array.dtype)
        if path[0] == "reward" and not self._declared(path) and not casting.is_float(dtype):
            dtype = np.dtype(np.float64)
        return dtype, array.shape[batched:]

    def _stacking(self, leaf: Leaf) -> tuple[int, int]:
        stack = _lookup(self.frame_stack, leaf.path[1:], 1)
        if leaf.path[0] != "obs" or not leaf.nbytes or leaf.dtype == casting.TEXT or stack == 1:
            return 1, 0
        axis, shape = _lookup(self.stack_axis, leaf.path[1:], 0), leaf.shape
        if -len(shape) <= axis < len(shape) and shape[axis] % stack == 0:
            return stack, axis % len(shape)
        if len(leaf.path) > 1 and not isinstance(self.frame_stack, dict):
            return 1, 0  # One number for a whole dict means the leaves that it fits.
        fitting = [i - len(shape) if i else 0 for i, size in enumerate(shape) if size % stack == 0]
        advice = f"Pass stack_axis={min(fitting, key=shape.__getitem__)}?" if fitting else "Check frame_stack"
        raise FieldError(f"{leaf.label}: got shape {shape}, expected a stack of {stack} along axis {axis}. {advice}")

    def _check_all_apply(self, schema: Schema) -> None:
        for name, prefix in (("frame_stack", ("obs",)), ("stack_axis", ("obs",)), ("dtypes", ())):
            setting = getattr(self, name)
            for path, _ in trees.walk(setting) if isinstance(setting, dict) else ():
                if not schema.under(*prefix, *path):
                    known = ", ".join(leaf.label for leaf in schema.under(*prefix))
                    raise ArgumentError(f"{name} names {trees.label((*prefix, *path))}, but the fields are {known}")
        if isinstance(self.frame_stack, int) and self.frame_stack > max(leaf.stack for leaf in schema.stored):
            raise ArgumentError(
                f"frame_stack={self.frame_stack} along stack_axis={self.stack_axis} fits none of "
                + ", ".join(f"{leaf.label} {leaf.shape}" for leaf in schema.under("obs"))
            )


def _check_apart(path: trees.Path, leaves: Sequence[Leaf]) -> None:
    for leaf in leaves:
        if leaf.path[: len(path)] == path[: len(leaf.path)]:
            raise FieldError(f"{trees.label(path)}: the store has {leaf.label} already. Choose another name")


def with_fields(stored: Sequence[Leaf], defaults: Mapping[trees.Path, np.ndarray]) -> list[Leaf]:
    """The leaves, and then one for each default. One that was added before, with the same default, is passed over."""
    leaves, names = list(stored), {leaf.name for leaf in stored}
    for path, default in defaults.items():
        if not any(leaf.path == path and _same(leaf.default, default) for leaf in stored):
            _check_apart(path, leaves)
            if path[0] in _NUMBERS:
                casting.as_array(default, trees.label(path))
            leaf = Leaf(path, default.dtype, default.shape, _unused_name(path, names), "", default=default)
            leaf.check_size()
            leaves.append(replace(leaf, kind=kind_for(leaf, leaves)))
    if len(leaves) > limits.LEAVES:
        raise FieldError(f"a step would have more than the limit of {limits.LEAVES:,} arrays")
    return leaves


def _same(one: np.ndarray | None, other: np.ndarray) -> bool:
    if one is None or (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return one.tolist() == other.tolist() if one.dtype == casting.TEXT else one.tobytes() == other.tobytes()


def _unused_name(path: trees.Path, names: set[str]) -> str:
    """A lower-case ASCII name, so that no field's text reaches the file system."""
    stem = re.sub(r"[^a-z0-9]+", "_", "_".join(path).lower())[:40].strip("_") or "x"
    name = next(name for i in count(1) if (name := stem if i == 1 else f"{stem}_{i}") not in names)
    names.add(name)
    return name
