"""Mutations that keep every checksum valid, so that the parsers and decoders behind the checksums are reached.

As a program, it runs them against a build of the kernel: ``python -m tests.durability.fuzzing KERNEL FOLDER SEED N``.
"""

import importlib.util
import json
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import mmreplay
from mmreplay import kernel
from mmreplay.disk import fs
from mmreplay.disk.codecs.base import with_checksum
from mmreplay.fields import KINDS as FIELD_KINDS
from mmreplay.store import manifest

HEADER_BYTES = 64
EDGES = [0, 1, 2, 3, 4, 15, 16, 17, 63, 64, 255, 256, 2**15, 2**16, 2**24, 2**28, 2**31 - 1, 2**31, 2**32 - 1]
NUMBERS = [*EDGES, -1, 2**32, 2**40, 2**48, 2**53 - 1, 2**62, 2**63 - 1, -(2**63), 1_999_999_999]
VALUES = [
    *NUMBERS,
    None,
    True,
    0.5,
    1e308,
    2**64,
    10**400,
    "",
    "..",
    "../outside",
    "/",
    "\0",
    "\ud800",
    [],
    {},
    [[]],
    [0, 0],
]
VALUES += ["raw", "lz4hc", "zstd", "shuffled", "frames", "rows", "column", "nowhere", "object", "bool", "complex128"]


def fill(root, steps=40):
    """Raw, compressed and incompressible frames, and one whose chunk has several Blosc blocks."""
    rng, picture = np.random.default_rng(0), np.zeros((steps + 4, 30, 30), np.uint8)
    for t, frame in enumerate(picture):
        frame[:] = np.arange(30) % (t % 7 + 1)
        frame[t % 24 : t % 24 + 6] = rng.integers(0, 256, (6, 30))
    stacks = np.stack([picture[t : t + steps + 1] for t in range(4)], axis=-1)
    noise = rng.integers(0, 256, (steps, 600), np.uint8) * (np.arange(steps) < steps - 1)[:, None].astype(np.uint8)
    large = (np.arange(steps * 300_001).reshape(steps, -1) // 1000).astype(np.uint8)
    with mmreplay.ReplayBuffer(root, 1024, frame_stack=4, stack_axis=-1, alpha=0.5, commit_interval=None) as buffer:
        extras = {"noise": noise, "state": rng.random((steps, 20)), "large": large}
        buffer.extend(stacks[:-1], np.arange(steps), np.ones(steps), stacks[1:], extras=extras)
        buffer.commit({"note": [1, {"a": 2.5}]})


def garble(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4, 16])):
        at, how = rng.randrange(min(len(data), rng.choice([32, len(data), len(data)])) or 1), rng.random()
        if how < 0.55:
            data[at : at + 1] = [rng.choice([0, 15, 240, 255, rng.randrange(256), rng.randrange(256)])]
        elif how < 0.75:
            data[at & ~3 : (at & ~3) + 4] = rng.choice([*EDGES, len(data), max(0, len(data) - 4)]).to_bytes(4, "little")
        elif how < 0.85:
            size = rng.randrange(40)
            data[at : at + size] = rng.choice([rng.randbytes(size), b"\xff" * size])
        else:
            del data[at : at + rng.choice([1, 8, len(data)])]
    return data


def garble_chunk(data, spec, rng):
    index = np.frombuffer(data[-4 - 16 * spec.shard_chunks : -4], "<i8").reshape(-1, 2).copy()
    chunks = [data[offset : offset + size] for offset, size in index.tolist() if size > 0]
    victim = rng.randrange(len(chunks))
    if spec.codec.name == "shuffled" and rng.random() < 0.6:  # wrong values, soundly encoded
        rows = spec.codec.decode(spec, chunks[victim]).copy().view(spec.dtype)
        rows.flat[rng.randrange(min(rows.size, 40))] = np.array(rng.choice(NUMBERS)).astype(spec.dtype)
        chunks[victim] = spec.codec.encode(spec, rows).data.tobytes()
    else:
        body = garble(chunks[victim][:-4], rng)
        if len(body) >= 16 and rng.random() < 0.9:
            body[12:16] = len(body).to_bytes(4, "little")  # Blosc's own note of its size
        chunks[victim] = with_checksum(bytes(body))
    sizes = np.array([len(chunk) for chunk in chunks])
    index[: len(sizes)] = np.stack([HEADER_BYTES + np.cumsum(sizes) - sizes, sizes], axis=1)
    return data[:HEADER_BYTES] + b"".join(chunks) + with_checksum(index.tobytes())


def garble_index(data, spec, rng):
    at = len(data) - 4 - 16 * spec.shard_chunks
    index = np.frombuffer(data[at:-4], "<i8").copy()
    for _ in range(rng.choice([1, 1, 2, 3])):
        entry = rng.randrange(2 * max(1, int((index[1::2] > 0).sum())))
        near = rng.choice([at, len(data), int(index[entry]) % 2**32, int(rng.choice(index)) % 2**32])
        index[entry] = rng.choice([rng.choice(NUMBERS), near + rng.randint(-5, 5)])
    return data[:at] + with_checksum(index.tobytes())


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


def body_of(text):
    body = json.loads(text)["attributes"]["mmreplay"]
    del body["checksum"]
    return body


def garble_manifest(text, rng):
    body = body_of(text)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        everywhere = list(places(body))
        (node, key), how = rng.choice(everywhere), rng.random()
        if how < 0.1:
            del node[key]
        elif how < 0.5 and type(node[key]) is int:
            node[key] = rng.choice([node[key] + 1, node[key] - 1, node[key] * 2, node[key] // 2, rng.choice(NUMBERS)])
        else:
            other, place = rng.choice(everywhere)
            node[key] = json.loads(json.dumps(other[place] if how < 0.65 else rng.choice(VALUES)))
    return manifest.document(body)


def read_all(root, fields=None):
    """Only the library's own errors may come of it."""
    try:
        with mmreplay.open(root) as reader:
            reader.get(reader.ids[:64], fields=fields)
            if fields is None:
                reader.sample(4, n_step=3, gamma=0.9, history=2, fields=["obs", "reward"])
                reader.sample_sequences(2, 3, before=1, cross_episodes=True, fields=["obs"])
                reader.episodes()
    except mmreplay.MMReplayError:
        return "refused"
    return "read"


def run(root, target, seed, rounds):
    """Mutate one file at a time and read the store. Returns how often that was refused, and how often not."""
    rng, commit, outcomes = random.Random(seed), manifest.read(root), Counter()
    mapped = [leaf for leaf in commit.schema.stored if leaf.kind in ("frames", "rows")]
    fields = {FIELD_KINDS[leaf.kind].arrays(leaf)[0].name: [leaf.path] for leaf in mapped}
    arrays = [*commit.arrays.values(), *[array for array in commit.arrays.values() if array.spec.name in fields] * 3]
    for _ in range(rounds):
        stored = rng.choice(arrays)
        file = root / commit.group / stored.spec.name / stored.spec.file(rng.choice(list(stored.stamps)))
        file = root / "zarr.json" if target == "manifest" else file
        sound = file.read_bytes()
        if target == "manifest":
            file.write_bytes(garble_manifest(sound, rng))
        else:
            file.write_bytes({"chunk": garble_chunk, "index": garble_index}[target](sound, stored.spec, rng))
        outcomes[read_all(root, None if target == "manifest" else fields.get(stored.spec.name))] += 1
        file.write_bytes(sound)
    return outcomes


def use_library(library):
    """Make this build of the extension the active kernel, in a process that was started without one."""
    spec = importlib.util.spec_from_file_location("_native", library)
    sys.modules["mmreplay.kernel._native"] = importlib.util.module_from_spec(spec)
    kernel.active = importlib.import_module("mmreplay.kernel.native")
    assert kernel.active.take is sys.modules["mmreplay.kernel._native"].take


def main(library, folder, seed, rounds):
    use_library(library)
    fs._sync = lambda descriptor: None
    fill(root := Path(folder) / "store")
    print(json.dumps({target: run(root, target, int(seed), int(rounds)) for target in ("chunk", "index", "manifest")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
