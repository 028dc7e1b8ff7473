"""What sampling returns."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem, itemgetter
from typing import Any, NamedTuple

import numpy as np

from mmreplay.errors import AbsentError, ArgumentError, NoFieldError
from mmreplay.values import bfloat16, checks, trees

_NUMPY = (np.ndarray, np.generic)
_OF_SEQUENCES = ("valid", "is_first", "anchors")
_FACTS = ("ids", "weights", "discounts", *_OF_SEQUENCES)


def is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, np.ndarray) and value.dtype.hasobject)


def as_tensor(array: np.ndarray) -> Any:
    """With the same memory. PyTorch must have been imported."""
    torch = sys.modules["torch"]
    if bfloat16.is_it(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _describe(value: Any) -> str:
    if is_text(value):
        return f"str {np.shape(value)}"
    if hasattr(value, "dtype"):
        return f"{value.dtype} {tuple(value.shape)}"
    return repr(value)  # JAX can put anything in a leaf's place.


class _Field:
    """An attribute of a batch that is one of its fields."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: Batch | None, owner: type) -> Any:
        if batch is None:
            return self
        if self._name not in batch._fields:
            raise AbsentError(batch._no_field(self._name))
        return batch._fields[self._name]


class _Fact(_Field):
    """An attribute of a batch that tells of the draw. Weights that are all 1 are made only if they are asked for."""

    def __get__(self, batch: Batch | None, owner: type) -> Any:
        if batch is None:
            return self
        if self._name not in batch._facts:
            if self._name in _OF_SEQUENCES:
                raise AbsentError(f"this batch has no {self._name}: only sequences have it")
            if self._name != "weights":
                raise AbsentError(f"this batch has no {self._name}: pass gamma= to sample or get")
            drawn = batch._facts.get("anchors", batch.ids)  # A sequence has one weight for all its steps.
            batch._facts["weights"] = np.ones(np.shape(drawn), np.float32)
        return batch._facts[self._name]


class Batch(Mapping[str, Any]):
    """A mapping from field names to arrays (or to dicts of arrays), which owns its memory.

    The six standard fields are attributes too. Facts about the draw are attributes only:

    - ``ids``: int64, (B,) or (B, T); -1 where a sequence is padded.
    - ``weights``: float32 (B,) importance weights, over the batch's largest; ones without priorities.
    - ``discounts``: float32 (B,), so that ``target = reward + discounts * V(next_obs)``. Needs ``gamma``.
    - ``valid`` and ``is_first``, bool (B, T), and ``anchors``, int64 (B,): sequences only.
    """

    __slots__ = ("_facts", "_fields", "_weight_scale")

    obs = _Field()
    action = _Field()
    reward = _Field()
    next_obs = _Field()
    terminated = _Field()
    truncated = _Field()
    ids = _Fact()
    weights = _Fact()
    discounts = _Fact()
    valid = _Fact()
    is_first = _Fact()
    anchors = _Fact()

    def __init__(self, fields: dict[str, Any], facts: dict[str, Any]) -> None:
        self._fields = fields
        self._facts = facts
        self._weight_scale = 0.0  # The log of the largest weight, before it was scaled to 1.

    def __getitem__(self, name: str) -> Any:
        if isinstance(name, str) and name in self._fields:
            return self._fields[name]
        if isinstance(name, str) and "/" in name:
            for path in self._paths():
                for depth in range(1, len(path) + 1):
                    if "/".join(path[:depth]) == name:
                        return reduce(getitem, path[:depth], self._fields)
        raise NoFieldError(self._no_field(name))

    def _paths(self) -> list[trees.Path]:
        return [path for path, _ in trees.walk(self._fields)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        leaves = [f"{trees.label(path)}: {_describe(value)}" for path, value in trees.walk(self._fields)]
        return f"Batch({', '.join(leaves)})"

    def _no_field(self, name: str) -> str:
        known = ", ".join(map(repr, self._fields)) or "none"
        return f"this batch has no field {name!r}; it has {known}"

    def unpack(self, *names: str) -> tuple[Any, ...]:
        """The fields with these ``names``, or facts such as ``"weights"``, as a tuple. With none, every field."""
        values = []
        for name in names or self._fields:
            is_fact = name in _FACTS and name not in self._fields
            values.append(getattr(self, name) if is_fact else self[name])
        return tuple(values)

    def to_dict(self) -> dict[str, Any]:
        """A plain dict of the fields, and of the facts such as ``"weights"``. A field with a fact's name hides it."""
        result = trees.apply(lambda value: value, self._fields)  # new dicts, with the same arrays
        for name in _FACTS:
            has_fact = name in self._facts or name == "weights"
            if has_fact and name not in self._fields:
                result[name] = getattr(self, name)
        return result

    def _by_field(self, dtypes: Mapping[str, Any]) -> dict[str, Any]:
        """``dtypes`` nested as the fields are, with the entry for obs given to next_obs too."""
        paths = self._paths()
        has_obs = "obs" in self._fields
        if not has_obs:  # A key such as "obs/top" still stands for that part of next_obs.
            paths += [("obs", *path[1:]) for path in paths if path[0] == "next_obs"]
        wanted = dict(trees.spelled_out(dtypes, paths))
        if "obs" in wanted and "next_obs" in self._fields:
            wanted.setdefault("next_obs", wanted["obs"])
            if not has_obs:
                del wanted["obs"]
        return wanted

    def to_torch(self, device: Any = "cpu", *, dtypes: Mapping[str, Any] | None = None, float64: bool = False) -> Batch:
        """A batch of tensors, which on the CPU share this batch's memory. Text stays as it is.

        Args:
            device: Where the tensors go.
            dtypes: Torch dtypes by field name, or by nested key, to cast to on the device, after the transfer. The
                entry for ``"obs"`` covers ``"next_obs"`` too.
            float64: Keep float64, which otherwise becomes float32.
        """
        torch = sys.modules.get("torch") or checks.require("torch", "torch")
        moves = str(device) != "cpu"

        def convert(value: Any, dtype: Any = None) -> Any:
            if type(value) is dict:
                if not isinstance(dtype, dict):
                    return {key: convert(child, dtype) for key, child in value.items()}
                for key in dtype:
                    if key not in value:
                        raise ArgumentError(f"dtypes names {key!r}, expected one of {list(value)}")
                return {key: convert(child, dtype.get(key)) for key, child in value.items()}
            if is_text(value):
                return value
            is_numpy = isinstance(value, _NUMPY)
            tensor = as_tensor(np.asarray(value)) if is_numpy else value
            if dtype is None and not float64 and tensor.dtype is torch.float64:
                tensor = tensor.float()  # Before the transfer: some devices have no float64.
            if moves or not is_numpy:
                tensor = tensor.to(device)
            if dtype is None:
                return tensor
            if not isinstance(dtype, torch.dtype):
                raise ArgumentError(f"dtypes: got {dtype!r}, expected a torch dtype such as torch.float32")
            return tensor.to(dtype)

        if not isinstance(dtypes, Mapping | None):
            raise ArgumentError(f"dtypes: got {dtypes!r}, expected a dict such as {{'obs': torch.float32}}")
        wanted = self._by_field(dtypes) if dtypes else None
        fields = convert(self._fields, wanted)
        facts = convert({**self._facts, "weights": self.weights})
        return Batch(fields, facts)


class Weights(NamedTuple):
    scaled: np.ndarray  # so that the largest is 1
    log_largest: float  # before that


def facts_of(batch: Batch) -> dict[str, Any]:
    """The dict that holds a batch's ``ids``, ``weights`` and the like."""
    return batch._facts


def set_weights(batch: Batch, weights: Weights) -> Batch:
    batch._facts["weights"] = weights.scaled
    batch._weight_scale = weights.log_largest
    return batch


def first_row(batch: Batch) -> Batch:
    return Batch(trees.apply(itemgetter(0), batch._fields), trees.apply(itemgetter(0), batch._facts))


def concatenate(batches: Sequence[Batch]) -> Batch:
    """One batch of NumPy arrays from several, with their weights brought to one scale."""

    def join(*parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts)

    scale = max(batch._weight_scale for batch in batches)
    fields = [batch._fields for batch in batches]
    facts = []
    for batch in batches:
        factor = np.float32(np.exp(batch._weight_scale - scale))
        facts.append({**batch._facts, "weights": batch.weights * factor})
    joined = Batch(trees.apply(join, *fields), trees.apply(join, *facts))
    joined._weight_scale = scale
    return joined
