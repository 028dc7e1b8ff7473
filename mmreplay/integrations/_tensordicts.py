"""Where each key of a TorchRL step goes in a store. The layout follows from the store's fields alone.

A key that is both at the root and under "next" is an observation, so it is stored once. The action, the reward and the
two flags become the standard fields, and everything else goes under the extra field "tensordict".
"""

from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_non_tensor

from mmreplay.batch import as_tensor
from mmreplay.buffer import ReplayBuffer
from mmreplay.errors import FieldError
from mmreplay.values import bfloat16, casting, trees
from mmreplay.values.schema import FIXED, FLAGS, Schema

_REST = "tensordict"
_PLAIN_OBS = "observation"
_NOT_OBSERVED = ("reward", "done", *FLAGS)
_DONE = ("next", "done")
_OF_A_SAMPLE = {("index",), ("index_generation",), ("_weight",), ("priority_weight",)}  # TorchRL adds these to a batch.

Layout = dict[trees.Path, list[trees.Path]]  # from a key to its field, or for "done", to the flags that make it


def to_fields(data: TensorDictBase) -> dict[str, Any]:
    """The arguments of ``extend`` for a tensordict of steps."""
    rest = {path: casting.as_values(value, trees.label(path)) for path, value in _leaves(data)}
    if not rest:
        raise FieldError("got a tensordict with no keys, expected at least one tensor")
    fields: dict[str, Any] = {}
    for name in ("reward", *FLAGS):
        value = rest.get(("next", name))
        kind = value is not None and value.shape[1:] == (1,) and bfloat16.widened(value[:0]).dtype.kind
        if kind == ("f" if name == "reward" else "b"):
            fields[name] = rest.pop(("next", name))[:, 0]
    if ("action",) in rest:
        fields["action"] = rest.pop(("action",))
    observed = [
        path
        for path, value in rest.items()
        if (twin := rest.get(("next", *path))) is not None
        and (twin.shape, twin.dtype) == (value.shape, value.dtype)
        and path[-1] not in _NOT_OBSERVED
        and path[0] != "next"
    ]
    if observed:
        fields["next_obs"] = _observation({path: rest.pop(("next", *path)) for path in observed})
    elif not rest:
        raise FieldError(f"got a tensordict of only {', '.join(fields)}, expected an observation too")
    else:  # A store needs an obs, and that is the field that it compresses best.
        observed = [max(sorted(rest), key=lambda path: rest[path].nbytes)]
    fields["obs"] = _observation({path: rest.pop(path) for path in observed})
    return {**fields, "extras": {_REST: trees.build(rest.items())} if rest else None}


def _leaves(data: TensorDictBase, prefix: trees.Path = ()) -> list[tuple[trees.Path, Any]]:
    found: list[tuple[trees.Path, Any]] = []
    for key, value in data.items():
        if is_non_tensor(value):
            found.append(((*prefix, key), value.tolist()))
        elif isinstance(value, TensorDictBase):
            found += _leaves(value, (*prefix, key))
        elif isinstance(value, torch.Tensor):
            found.append(((*prefix, key), value))
        else:
            raise FieldError(f"{trees.label((*prefix, key))}: got {type(value).__name__}, expected a tensor")
    return found


def _observation(leaves: dict[trees.Path, np.ndarray]) -> Any:
    return leaves[(_PLAIN_OBS,)] if list(leaves) == [(_PLAIN_OBS,)] else trees.build(leaves.items())


def layout(schema: Schema) -> Layout:
    keys: Layout = {}
    for leaf in schema.leaves:
        name, *below = leaf.path
        if name in ("obs", "next_obs"):
            key = (*["next"] * (name == "next_obs"), *(below or [_PLAIN_OBS]))
        elif name in ("reward", *FLAGS):
            key = ("next", *leaf.path)
        else:
            key = tuple(below) if name == _REST and below else leaf.path
        keys[key] = [leaf.path]
    if flags := [leaf.path for flag in FLAGS for leaf in schema.under(flag)]:
        keys.setdefault(_DONE, flags)
    return keys


def _texts(array: Any, axes: int) -> Any:
    """As non-tensor data with this many batch axes."""
    if not axes or not len(array):
        return NonTensorData(np.asarray(array, object).tolist(), batch_size=np.shape(array)[:axes])
    return NonTensorStack(*(_texts(part, axes - 1) for part in array))


def changes(buffer: ReplayBuffer, keys: Layout, ids: np.ndarray, data: TensorDictBase) -> dict[trees.Path, Any]:
    """The values for ``update`` that give these steps the keys of ``data``. Refuses a change to what cannot change."""
    values = {}
    for key, value in _leaves(data):
        if key in _OF_A_SAMPLE:
            continue
        if key not in keys:
            raise FieldError(f"{trees.label(key)} is not a key of the storage. To make it one, call buffer.add_field")
        path, array = keys[key][0], casting.as_values(value, trees.label(key))
        if path[0] not in FIXED:
            values[path] = array[..., 0] if path == ("reward",) and array.shape == (*ids.shape, 1) else array
            continue
        ((_, stored),) = _leaves(read(buffer, {key: keys[key]}, ids))
        if not np.array_equal(stored := casting.as_values(stored, ""), array, equal_nan=casting.is_float(stored.dtype)):
            raise FieldError(f"{trees.label(key)}: got other values, but observations and flags cannot change")
    return values


def read(buffer: ReplayBuffer, keys: Layout, ids: np.ndarray) -> TensorDict:
    """These keys of these steps, with the shape of ``ids`` as the batch size."""
    batch = buffer.get(ids.reshape(-1), fields=[path for paths in keys.values() for path in paths])
    arrays = dict(trees.walk(batch))

    def tensor(paths: list[trees.Path]) -> Any:
        array = arrays[paths[0]]
        if array.dtype.hasobject:
            return _texts(array.reshape(ids.shape + array.shape[1:]), ids.ndim)
        if paths[0][0] in FLAGS:
            array = np.logical_or.reduce([arrays[path] for path in paths])
        shape = array.shape[1:] or (1,) * (paths[0] in (("reward",), *((flag,) for flag in FLAGS)))
        return as_tensor(array.reshape(ids.shape + shape))

    return TensorDict(trees.build((key, tensor(paths)) for key, paths in keys.items()), ids.shape)
