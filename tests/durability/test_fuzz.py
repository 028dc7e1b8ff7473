"""Garbage behind valid checksums gives data or a named error: no signal, no stray access, no large allocation."""

import json
import os
import random
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import mmreplay
from mmreplay import kernel
from mmreplay.disk.codecs import RESIDENT, Jpeg, Lz4, Raw, Zstd
from mmreplay.disk.codecs.base import CorruptChunk, with_checksum
from mmreplay.disk.layout import Spec
from mmreplay.disk.stored import HEADER_BYTES
from mmreplay.runtime import limits
from mmreplay.store import manifest
from tests.durability import fuzzing
from tests.durability.disk import read_tree
from tests.durability.processes import cap_memory, in_child, share_out
from tests.durability.workloads import edited
from tests.model import film

CODECS = {codec.name: codec for codec in (Raw(), Lz4(), Zstd(), RESIDENT)}
pytestmark = [pytest.mark.usefixtures("no_fsync"), pytest.mark.soak_part("fuzz")]
SOURCES, HERE = Path(kernel.__file__).parent, Path(__file__).parent
SANITIZE = ["-O1", "-g", "-std=gnu11", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-pthread"]
OPTIONS = {"ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:handle_sigbus=0"}


def run(*command, **environment):
    environment = {**os.environ, **OPTIONS, **environment}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=HERE.parent.parent)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    (folder / "probe.c").write_text("int main(void) { return 0; }")
    try:
        run("gcc", *SANITIZE, folder / "probe.c", "-o", folder / "probe")
        run(folder / "probe")
    except (AssertionError, FileNotFoundError):
        pytest.skip("needs gcc with AddressSanitizer")
    return "gcc", *SANITIZE


def samples():
    """Plain chunks whose encodings have long and short literals and matches of every period, and several blocks."""
    rng = np.random.default_rng(0)
    for size in (200, 1000, 7056, 300_001):
        periods = [np.tile(rng.integers(0, 256, p), 1 + int(rng.integers(200)) // p) for p in rng.integers(1, 70, 3000)]
        yield np.concatenate(periods)[:size].astype(np.uint8)
        yield (rng.integers(0, 256, size) * (rng.random(size) < 0.05)).astype(np.uint8)
    yield from (film(kind, 4, (2000,)).ravel() for kind in ("sprites", "scrolling", "busy"))
    yield np.zeros(5000, np.uint8)
    yield rng.integers(0, 256, 600, np.uint8)


def spec_of(codec, plain):
    return Spec("x", np.dtype(np.uint8), plain.shape, CODECS[codec], 1, 1)


def test_the_decoder_under_address_sanitizer(compiler, tmp_path, depth):
    sources = (SOURCES / f"{name}.c" for name in ("blosc", "rolling", "compress", "crc32c"))
    run(*compiler, f"-I{SOURCES}", HERE / "fuzz_decoder.c", *sources, "-o", tmp_path / "fuzz")
    files = []
    for number, plain in enumerate(samples()):
        files += [tmp_path / f"{number}.blosc", tmp_path / f"{number}.plain"]
        files[-2].write_bytes(CODECS["lz4hc"].encode(spec_of("lz4hc", plain), plain).data[:-4].tobytes())
        files[-1].write_bytes(plain.tobytes())
    decoded, refused = map(int, run(tmp_path / "fuzz", depth("8000", "300000"), *files).split())
    assert min(decoded, refused) > (decoded + refused) / 10
    depth.report("decoder fuzzed under AddressSanitizer", decoded=decoded, refused=refused)


@pytest.mark.soak
def test_whole_stores_under_address_sanitizer(compiler, tmp_path, depth):
    runtime, headers = run("gcc", "-print-file-name=libasan.so").strip(), Path(sysconfig.get_path("include"))
    if not os.path.isabs(runtime) or not (headers / "Python.h").exists():
        pytest.skip("needs a shared libasan and Python's headers")
    library = tmp_path / "_native.so"
    run(*compiler, "-O0", "-shared", "-fPIC", f"-I{headers}", *sorted(SOURCES.glob("*.c")), "-o", library)

    def fuzz(folder, seed):
        shutil.rmtree(folder / "store", ignore_errors=True)
        command = sys.executable, "-m", fuzzing.__name__, library, folder, str(seed), depth("25", "500")
        return json.loads(run(*command, LD_PRELOAD=runtime, MMREPLAY_KERNEL="0", PYTHONMALLOC="malloc"))

    results = share_out(fuzz, range(depth(1, 2)), tmp_path)
    for target in results[0]:
        outcomes = sum((Counter(result[target]) for result in results), Counter())
        assert outcomes["refused"] and (outcomes["read"] or target != "chunk")
        depth.report(f"{target} fuzzed under AddressSanitizer", **outcomes)


@pytest.mark.parametrize("codec", ["lz4hc", "zstd", "shuffled"])
def test_numcodecs_survives_garbage(codec, depth):
    def fuzz():
        cap_memory(256)
        rng, outcomes = random.Random(0), Counter()
        for plain in samples():
            spec = spec_of(codec, plain)
            if codec == "shuffled" and not len(plain) % 8:
                spec = Spec("x", np.dtype("i8"), (len(plain) // 8,), CODECS[codec], 1, 1)
            sound = spec.codec.encode(spec, plain).data[:-4].tobytes()
            for _ in range(depth(600, 12_000) // (1 + len(plain) // 20_000)):
                body = fuzzing.garble(sound, rng)
                body[12:16] = len(body).to_bytes(4, "little")
                try:
                    assert spec.codec.decode(spec, with_checksum(bytes(body))).size == plain.size
                    outcomes["decoded"] += 1
                except CorruptChunk:
                    outcomes["refused"] += 1
        return outcomes

    outcomes = in_child(fuzz)
    assert outcomes["decoded"] and outcomes["refused"]
    depth.report(f"numcodecs fuzzed, {codec}", **outcomes)


@pytest.fixture
def store(path):
    fuzzing.fill(path, 12)
    return path


@pytest.mark.parametrize("target", ["chunk", "index", "manifest"])
def test_whole_stores_under_a_memory_cap(target, both_paths, store, depth):
    outcomes = in_child(lambda: cap_memory(512) or fuzzing.run(store, target, len(both_paths), depth(60, 1200)))
    assert outcomes["refused"]
    depth.report(f"{target} fuzzed under a memory cap, {both_paths}", **outcomes)


def test_a_writer_and_the_tools_on_fuzzed_manifests(store, tmp_path, depth):
    def check(folder, seed):
        cap_memory(512) if not (folder / "store").exists() else shutil.rmtree(folder / "store")
        shutil.rmtree(folder / "repaired", ignore_errors=True)
        root, rng = Path(shutil.copytree(store, folder / "store", copy_function=shutil.copy)), random.Random(seed)
        while True:  # until the parser lets one through
            (root / "zarr.json").write_bytes(text := fuzzing.garble_manifest((store / "zarr.json").read_bytes(), rng))
            try:
                manifest.decode(text, str(root / "zarr.json"))
                break
            except (mmreplay.DamageError, mmreplay.VersionError):
                continue
        try:
            mmreplay.verify(root)
            mmreplay.repair(root, folder / "repaired")
            with mmreplay.open(root, "r+") as writer:
                step = dict(writer.get(writer.ids[-1]))
                standard = {name: step.pop(name) for name in ("obs", "action", "reward", "next_obs") if name in step}
                writer.add(**standard, extras=step)
        except mmreplay.MMReplayError:
            return "refused"
        return "written"

    outcomes = Counter(share_out(check, range(depth(16, 300)), tmp_path))
    assert len(outcomes) == 2
    depth.report("fuzzed manifests opened for writing", **outcomes)


def everywhere(body, rows, **entry):
    """A store that claims to be far longer than it is, in every array alike."""
    body.update(capacity=limits.CAPACITY, steps=[0, rows], alpha=None, meta_id=None)
    del body["arrays"][body["priorities"]]
    body["priorities"] = None
    for array in body["arrays"].values():
        array.update(entry, rows=[0, rows])
        array["stamps"] = [[-(-rows // array["shard_rows"]), *array["stamps"][0][1:]]]


def field(body, name):
    return next(entry for entry in body["fields"] if entry["name"] == name)


LIES = {
    "group above": lambda body: body.update(group="../outside"),
    "group absolute": lambda body: body.update(group="/outside"),
    "group is the root": lambda body: body.update(group="."),
    "priorities above": lambda body: body.update(priorities="../../outside"),
    "field above": lambda body: field(body, "action").update(name="x/../../../outside"),
    "array above": lambda body: body["arrays"].update({"../../outside": body["arrays"]["step_t"]}),
    "object dtype": lambda body: field(body, "action").update(dtype="object"),
    "terabyte rows": lambda body: field(body, "large").update(shape=[2**20, 2**20]),
    "rows at the limit": lambda body: [
        field(body, "large").update(shape=[limits.VALUE_BYTES]),
        body["arrays"]["field_large"].update(
            shard_rows=1, stamps=[[12, *body["arrays"]["field_large"]["stamps"][0][1:]]]
        ),
    ],
    "wider rows": lambda body: field(body, "large").update(shape=[2_000_000]),
    "wider raw rows": lambda body: field(body, "state").update(shape=[2000]),
    "huge stack": lambda body: field(body, "obs").update(stack=2**20, shape=[30, 30, 2**20]),
    "huge chunks": lambda body: body["arrays"]["frames_obs"].update(chunk_rows=2**22, shard_rows=2**22),
    "huge shard index": lambda body: body["arrays"]["field_state"].update(chunk_rows=1, shard_rows=2**16),
    "huge stamp count": lambda body: body["arrays"]["step_t"]["stamps"][0].__setitem__(0, 2**40),
    "endless frames": lambda body: body["arrays"]["frames_obs"].update(rows=[0, 2**52]),
    "two billion steps": lambda body: everywhere(body, limits.CAPACITY),
    "eight million steps": lambda body: everywhere(body, 2**23),
    "more steps than capacity": lambda body: body.update(capacity=1),
    "too many fields": lambda body: body["fields"].extend(body["fields"][:1] * 50_000),
    "too much meta": lambda body: body.update(meta={"x": "y" * 2 * limits.META_BYTES}),
    "too long": lambda body: body.update(padding="y" * limits.MANIFEST_BYTES),
}
TEXTS = {
    "deep": lambda: b"[" * 10**6,
    "millions of lists": lambda: b"[" + b"[]," * (limits.MANIFEST_BYTES // 3 - 2) + b"[]]",
    "long number": lambda: b'{"attributes": {"mmreplay": {"format_version": ' + b"9" * 10**6 + b"}}}",
}


@pytest.mark.parametrize("lie", [*LIES, *TEXTS])
def test_a_manifest_that_lies_is_refused_under_a_memory_cap(lie, store, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/c.7").write_text("keep")
    body = fuzzing.body_of((store / "zarr.json").read_bytes())
    if lie in LIES:
        LIES[lie](body)
    (store / "zarr.json").write_bytes(manifest.document(body) if lie in LIES else TEXTS[lie]())
    before = read_tree(tmp_path)

    def refuse():
        cap_memory(200)
        for mode in ("r", "r+"):
            with pytest.raises(mmreplay.DamageError, match=str(store)):
                mmreplay.open(store, mode)

    in_child(refuse)
    after = read_tree(tmp_path)
    after["store"]["_writer"]["lock"] = before["store"]["_writer"]["lock"]
    assert after == before


@pytest.mark.parametrize("change", [{"format_version": 2}, {"required_features": ["mutable_fields"]}])
def test_a_newer_store_is_refused_by_everything(change, store, tmp_path):
    with mmreplay.open(store) as reader:
        reader.snapshot(tmp_path / "saved")
    (store / "zarr.json").write_bytes(manifest.document(fuzzing.body_of((store / "zarr.json").read_bytes()) | change))
    for call in (
        lambda: mmreplay.open(store),
        lambda: mmreplay.ReplayBuffer(store, 1024),
        lambda: mmreplay.verify(store),
        lambda: mmreplay.repair(store, tmp_path / "repaired"),
        lambda: mmreplay.restore(tmp_path / "saved", store),
    ):
        with pytest.raises(mmreplay.VersionError, match="Upgrade"):
            call()


@pytest.mark.parametrize("shape", [(40, 56), (40, 56, 3)])
def test_garbled_jpeg_files(shape, depth):
    def work():
        cap_memory(256)
        rng, outcomes = random.Random(0), Counter()
        spec = Spec("x", np.dtype(np.uint8), shape, Jpeg(), 1, 1)
        sound = spec.codec.encode(spec, np.random.default_rng(0).integers(0, 99, shape, np.uint8)).data[8:-4].tobytes()
        for _ in range(depth(3000, 100_000)):
            file = bytes(fuzzing.garble(sound, rng))
            try:
                chunk = with_checksum(np.array([1, len(file)], "<u4").tobytes() + file)
                assert spec.codec.decode(spec, chunk).size == spec.row_bytes
                outcomes["decoded"] += 1
            except CorruptChunk:
                outcomes["refused"] += 1
        return outcomes

    outcomes = in_child(work)
    assert outcomes["decoded"] and outcomes["refused"]
    depth.report("garbled JPEG files", **outcomes)


def test_patches_under_a_memory_cap(both_paths, path, depth):
    edited(path, crashed=True)
    files = {file: file.read_bytes() for file in sorted(path.glob("data_*/*/p.*"))}

    def garbled(sound, rng):
        """The index, or what follows it, with a checksum that matches."""
        at = HEADER_BYTES + 8
        end = at + int.from_bytes(sound[HEADER_BYTES:at], "little")
        start, stop = rng.choice([(at, end), (end, len(sound))])
        body = bytearray(sound[start : stop - 4])
        body[rng.randrange(len(body))] = rng.choice([0, 1, 127, 255])
        return sound[:start] + with_checksum(bytes(body)) + sound[stop:]

    def fuzz():
        cap_memory(256)
        rng, outcomes = random.Random(0), Counter()
        for file, sound in rng.choices(list(files.items()), k=depth(60, 3000)):
            file.write_bytes(garbled(sound, rng))
            try:
                with mmreplay.open(path) as reader:
                    reader.get(reader.ids)
                outcomes["read"] += 1
            except mmreplay.DamageError:
                outcomes["refused"] += 1
            file.write_bytes(sound)
        return outcomes

    outcomes = in_child(fuzz)
    assert outcomes["read"] and outcomes["refused"]
    depth.report("patches fuzzed", **outcomes)
