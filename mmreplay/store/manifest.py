"""The manifest: one commit of a store, kept in the attributes of the root group."""

import json
import re
import secrets
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from mmreplay import casting, checks, limits, trees
from mmreplay.disk import Group, Stamp, StoredArray, codecs, fs, layout
from mmreplay.disk.shard import FULL
from mmreplay.errors import ArgumentError, DamageError, MMReplayError, StoreNotFoundError, VersionError
from mmreplay.fields import KINDS, arrays_of, choices
from mmreplay.fields.base import ArraySchema
from mmreplay.fields.priorities import PRIORITY_ARRAY
from mmreplay.kernel.interface import EPISODE
from mmreplay.schema import FLAGS, Leaf, Schema
from mmreplay.settings import Settings
from mmreplay.store.lineage import Lineage

FORMAT_VERSION = 1
SPARE = "manifest"  # A copy in the scratch folder, for repair alone.
NOTES = ("slot_origin", "ray_calls")  # The integrations' own state. It is stored among the keys of meta, and hidden.

_MOST_CONTAINERS = 1 << 20
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_TOKEN = re.compile(r"[0-9a-f]{16}")
_NAME = re.compile(r"[a-z0-9_]{1,48}")


def new_group() -> str:
    return f"data_{secrets.token_hex(4)}"


@dataclass(frozen=True)
class Manifest:
    capacity: int
    settings: Settings
    generator: dict[str, Any]  # the state of a PCG64
    alpha: float | None = None
    unlimited: bool = False  # It never evicts. Its capacity is then the limit.
    store_id: str = field(default_factory=lambda: secrets.token_hex(8))
    group: str = field(default_factory=new_group)
    commit: int = 0
    start: int = 0
    stop: int = 0
    schema: Schema | None = None
    arrays: dict[str, StoredArray] = field(default_factory=dict)  # by name, but that of the priorities by "priorities"
    top_priority: float | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    meta_id: int | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    lineage: Lineage = field(default_factory=Lineage)

    def files(self, root: Path) -> Group:
        return Group(root / self.group, self.store_id)

    def shards(self) -> list[tuple[StoredArray, int]]:
        return [(stored, number) for stored in self.arrays.values() for number in stored.stamps]

    def encode(self) -> bytes:
        state, priorities = self.generator, self.arrays.get(PRIORITY_ARRAY.name)
        leaves = self.schema.stored if self.schema else ()
        words = state["state"]["state"], state["state"]["inc"], state["has_uint32"], state["uinteger"]
        chosen = self.settings.codecs if self.schema is None else None
        used = [*(stored.spec.codec for stored in self.arrays.values()), *choices.codecs_in(chosen)]
        body = {
            "format_version": FORMAT_VERSION,
            "required_features": sorted({codec.feature for codec in used} - {""}),
            "store_id": self.store_id,
            "commit": self.commit,
            "group": self.group,
            "capacity": self.capacity,
            "unlimited": self.unlimited,
            "steps": [self.start, self.stop],
            "settings": {key: value for key, value in asdict(self.settings).items() if key != "codecs"},
            "codecs": chosen,
            "fields": [{**asdict(leaf), "dtype": leaf.dtype.name} for leaf in leaves],
            "has_next_obs": bool(self.schema and self.schema.has_next),
            "arrays": {stored.spec.name: _array_json(stored) for stored in self.arrays.values()},
            "alpha": self.alpha,
            "priorities": priorities and priorities.spec.name,
            "top_priority": self.top_priority,
            "generator": list(map(str, words)),
            "meta": self.meta | self.notes,
            "meta_id": self.meta_id,
            "openings": self.lineage.openings,
        }
        return document(body)


def check_description(commit: Manifest) -> None:
    """Refuse fields and settings that would leave the manifest no room to grow."""
    size = len(replace(commit, arrays={}, meta={}).encode())
    if size > limits.DESCRIPTION_BYTES:
        raise ArgumentError(
            f"the names and settings of the fields take {size:,} bytes of JSON, over the limit of "
            f"{limits.DESCRIPTION_BYTES:,}. Use fewer or shorter keys"
        )


def encode_checked(commit: Manifest) -> bytes:
    """A manifest that could not be read again must never replace one that can."""
    text = commit.encode()
    try:
        _expect(len(text) <= limits.MANIFEST_BYTES, f"the manifest is over {limits.MANIFEST_BYTES:,} bytes")
        _parse(_loads(text)["attributes"]["mmreplay"])
    except ValueError as error:
        raise ArgumentError(f"cannot commit, because {error}") from error
    return text


def document(body: dict[str, Any]) -> bytes:
    """The root zarr.json for a manifest's body, with its checksum."""
    attributes = {"mmreplay": {**body, "checksum": _checksum(body)}}
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}, allow_nan=False).encode()


def _checksum(body: dict[str, Any]) -> int:
    return google_crc32c.value(json.dumps(body, separators=(",", ":"), sort_keys=True).encode())


def _array_json(stored: StoredArray) -> dict[str, Any]:
    spec, runs = stored.spec, groupby(stored.stamps.values())
    return {
        "codec": spec.codec.name,
        "choice": spec.choice,
        "chunk_rows": spec.chunk_rows,
        "shard_rows": spec.shard_rows,
        "rows": [stored.start, stored.stop],
        "stamps": [[len(list(shards)), *stamp] for stamp, shards in runs],
    }


def is_store(root: Path) -> bool:
    """Whether the folder is, or was, a store with a commit: its manifest may be damaged or gone."""
    if not root.is_dir():
        return False
    if (root / layout.SCRATCH).is_dir():
        return any(name == layout.METADATA or layout.GROUP.fullmatch(name) for name in fs.names(root))
    try:
        return b'"mmreplay"' in fs.read(root / layout.METADATA, limits.MANIFEST_BYTES)
    except DamageError:
        return False


def read(root: Path, *, spare: bool = False) -> Manifest:
    if not is_store(root):
        found = "holds no mmreplay store" if root.exists() else "does not exist"
        raise StoreNotFoundError(f"{root} {found}. ReplayBuffer(path, capacity) creates a store")
    file = root / layout.SCRATCH / SPARE if spare else root / layout.METADATA
    return decode(fs.read(file, limits.MANIFEST_BYTES), file)


def read_any(root: Path) -> Manifest | None:
    """The manifest, or else its spare copy, or None if both are damaged."""
    for spare in (False, True):
        with suppress(DamageError):
            return read(root, spare=spare)
    return None


def decode(text: bytes, file: Path) -> Manifest:
    """Parse a manifest, trusting none of it."""
    try:
        node = _loads(text)
        body = node["attributes"]["mmreplay"]
        version, features = checks.whole("format_version", body["format_version"], 1), body.get("required_features")
        checksum = body.pop("checksum", None)
        intact = checksum == _checksum(body)
        # A later version may sum differently. But if the sum fits our own number, only that number was damaged.
        newer = version > FORMAT_VERSION and checksum != _checksum({**body, "format_version": FORMAT_VERSION})
        if isinstance(features, list):
            features = [name for name in features if not name or all(name != c.feature for c in codecs.CODECS.values())]
        if newer or (intact and features):
            needs = f"format version {version}" if version > FORMAT_VERSION else f"the features {features!r:.200}"
            raise VersionError(
                f"{file.parent} needs {needs}, and this mmreplay reads version {FORMAT_VERSION}. Upgrade mmreplay"
                + ("" if intact else " (or else its manifest is damaged)")
            )
        _expect(intact, "it does not match its checksum")
        _expect((node["zarr_format"], node["node_type"]) == (3, "group"), "it is not a Zarr v3 group")
        return _parse(body)
    except VersionError:
        raise
    except MemoryError:
        raise DamageError(file, "the manifest is not valid, or too large for the memory that is left") from None
    except (MMReplayError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DamageError(file, f"the manifest is not valid: {problem:.300}") from None


def _loads(text: bytes) -> Any:
    """Three bytes of JSON make a list of eighty, so they are counted first."""

    def is_modest(text: bytes) -> bool:
        return text.count(b"[") + text.count(b"{") <= _MOST_CONTAINERS

    _expect(is_modest(text) or is_modest(_STRING.sub(b"", text)), f"it has over {_MOST_CONTAINERS:,} lists and dicts")
    return json.loads(text)


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _matching(pattern: re.Pattern[str], text: str) -> str:
    _expect(pattern.fullmatch(text), f"{text!r:.60} is not a name that mmreplay writes")
    return text


def _range(name: str, pair: Any, most: int) -> tuple[int, int]:
    first, last = pair
    start = checks.whole(name, first, 0, most)
    return start, checks.whole(name, last, start, most)


def _parse_leaf(entry: dict[str, Any], others: list[Leaf]) -> Leaf:
    path, place = tuple(entry["path"]), entry["place"]
    _expect(0 < len(path) <= limits.NESTING and all(map(trees.is_name, path)), "a field has a bad path")
    _expect(entry["dtype"] in casting.DTYPES and len(entry["shape"]) <= limits.DIMENSIONS, "a field has a bad type")
    shape = tuple(checks.whole("shape", size, 0, sys.maxsize) for size in entry["shape"])
    stack, axis = checks.whole("stack", entry["stack"], 1, limits.STACK), checks.whole("axis", entry["axis"], 0)
    name = _matching(_NAME, entry["name"])
    leaf = Leaf(path, np.dtype(entry["dtype"]), shape, name, place, bool(entry["rounds"]), stack, axis)
    _expect(leaf.nbytes <= limits.VALUE_BYTES, f"{leaf.label} is over the limit of {limits.VALUE_BYTES:,} bytes")
    np.empty((0, *shape), leaf.dtype)  # NumPy has a limit of its own, even on shapes with a zero.
    _expect(path[0] != "next_obs" and place in KINDS and KINDS[place].takes(leaf, others), f"{leaf.label} is misplaced")
    is_frames = path[0] == "obs" and leaf.nbytes
    _expect(stack == 1 or (is_frames and shape[axis] % stack == 0), f"{leaf.label} has a bad stack")
    is_flag = (len(path), leaf.dtype.kind, shape, place) == (1, "b", (), "column")
    _expect(path[0] not in FLAGS or is_flag, f"{leaf.label} is not a flag")
    return leaf


def _parse_schema(body: dict[str, Any]) -> Schema | None:
    if not body["fields"]:
        return None
    _expect(len(body["fields"]) <= limits.LEAVES, f"it has more than {limits.LEAVES:,} fields")
    leaves: list[Leaf] = []
    for entry in body["fields"]:
        leaves.append(_parse_leaf(entry, leaves))
    paths = {leaf.path for leaf in leaves}
    _expect(len(paths) == len({leaf.name for leaf in leaves}) == len(leaves), "two fields have one name")
    _expect(not any(path[:n] in paths for path in paths for n in range(len(path))), "a field lies inside another")
    _expect(any(path[0] == "obs" for path in paths), "it has no obs")
    return Schema(leaves, bool(body["has_next_obs"]))


def _parse_codec(array: ArraySchema, entry: dict[str, Any]) -> tuple[codecs.Codec, str]:
    """An array's codec, and the choice that led to it. Where the manifest has none, zstd was chosen or nothing was."""
    if array.resident:
        return codecs.RESIDENT, codecs.AUTO
    choice = entry.get("choice", "zstd" if entry["codec"] == "zstd" else codecs.AUTO)
    automatic = (codec for codec in codecs.AUTOMATIC if codec.name == entry["codec"])
    return codecs.named(choice) or next(automatic, codecs.AUTOMATIC[0]), choice


def _parse_array(array: ArraySchema, name: str, entry: dict[str, Any], shards_left: int) -> StoredArray:
    chunk_rows = checks.whole(f"chunk_rows of {name}", entry["chunk_rows"], 1, layout.MAX_CHUNK_BYTES)
    most_rows = chunk_rows * layout.MAX_SHARD_CHUNKS
    shard_rows = checks.whole(f"shard_rows of {name}", entry["shard_rows"], chunk_rows, most_rows)
    codec, choice = _parse_codec(array, entry)
    spec = layout.Spec(name, array.dtype, array.shape, codec, chunk_rows, shard_rows, choice)
    _expect(codec.name == entry["codec"] and codec.fits(array.dtype, array.shape), f"{name} has an unknown codec")
    _expect(chunk_rows == 1 or not codec.lossy, f"{name} has more than one row a chunk")
    _expect(chunk_rows.bit_count() == shard_rows.bit_count() == 1, f"{name} is not chunked in powers of two")
    _expect(chunk_rows == 1 or spec.chunk_bytes <= layout.MAX_CHUNK_BYTES, f"the chunks of {name} are too large")
    _expect(shard_rows * spec.row_bytes <= layout.MAX_SHARD_BYTES, f"the shards of {name} are too large")
    start, stop = _range(f"rows of {name}", entry["rows"], FULL)
    shards, stamps = spec.shards(start, stop), list[Stamp]()
    _expect(len(shards) <= shards_left, f"it lists more than {limits.SHARDS:,} shards")
    for count, opening, serial in entry["stamps"]:
        stamp = Stamp(_matching(_TOKEN, opening), checks.whole("serial", serial, 1, FULL))
        stamps += [stamp] * checks.whole(f"stamps of {name}", count, 1, len(shards) - len(stamps))
    _expect(len(stamps) == len(shards), f"a shard of {name} has no stamp")
    return StoredArray(spec, start, stop, dict(zip(shards, stamps, strict=True)))


def _parse_arrays(body: dict[str, Any], schema: Schema | None, start: int, stop: int) -> dict[str, StoredArray]:
    names = {array: array.name for array in arrays_of(schema)}
    if body["priorities"] is not None:
        names[PRIORITY_ARRAY] = _matching(layout.PRIORITIES, body["priorities"])
    _expect(set(names.values()) == set(body["arrays"]), "its arrays do not match its fields")
    arrays: dict[str, StoredArray] = {}
    shards_left = limits.SHARDS
    for array, name in names.items():
        stored = arrays[array.name] = _parse_array(array, name, body["arrays"][name], shards_left)
        shards_left -= len(stored.stamps)
        like = arrays.get(EPISODE if array.is_column else array.follows, stored)
        rows = (start, stop) if array.per_step else (like.start, like.stop)
        if array is PRIORITY_ARRAY:
            rows = (0, stop - start)
        _expect((stored.start, stored.stop) == rows and stored.stamps, f"{name} has the wrong rows")
        if array.is_column:
            _expect(stored.spec.chunk_rows == like.spec.chunk_rows, f"{name} is chunked unlike the other columns")
    return arrays


def _parse(body: dict[str, Any]) -> Manifest:
    capacity = checks.whole("capacity", body["capacity"], 1)
    start, stop = _range("steps", body["steps"], limits.ID)
    schema = _parse_schema(body)
    _expect(stop - start <= capacity, "it has more steps than its capacity")
    _expect(stop > start if schema else not stop, "it has steps without fields, or fields without steps")
    arrays = _parse_arrays(body, schema, start, stop)
    state, increment, has_spare, spare = (int(text[:40]) for text in body["generator"])
    _expect(increment % 2 == 1, "its generator is not a PCG64")
    bits = np.random.PCG64(0)
    bits.state = {
        "bit_generator": "PCG64",
        "state": {"state": state, "inc": increment},
        "has_uint32": has_spare,
        "uinteger": spare,
    }
    alpha, top, meta_id = body["alpha"], body["top_priority"], body["meta_id"]
    meta = {**body["meta"]}
    openings = [(checks.whole("id", at, 0, limits.ID), _matching(_TOKEN, by)) for at, by in body.get("openings", [])]
    _expect(alpha is not None or body["priorities"] is None, "it has priorities and no alpha")
    return Manifest(
        capacity=capacity,
        settings=Settings.checked(**body["settings"], codecs=body.get("codecs")),
        unlimited=body.get("unlimited") is True and capacity == limits.CAPACITY,
        generator=dict(bits.state),
        alpha=None if alpha is None else checks.real("alpha", alpha, 0, limits.ALPHA),
        store_id=_matching(_TOKEN, body["store_id"]),
        group=_matching(layout.GROUP, body["group"]),
        commit=checks.whole("commit", body["commit"], 0, FULL),
        start=start,
        stop=stop,
        schema=schema,
        arrays=arrays,
        top_priority=None if top is None else checks.real("top_priority", top, 0, limits.PRIORITY),
        notes={key: meta.pop(key) for key in NOTES if key in meta},
        meta=checks.meta(meta),
        lineage=Lineage(tuple(openings)),
        meta_id=None if meta_id is None else checks.whole("meta_id", meta_id, 0, stop),
    )
