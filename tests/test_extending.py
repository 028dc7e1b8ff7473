"""A new codec, or a new way to hold a field, is one class and one entry in a registry."""

import zlib

import numpy as np
import pytest
import zarr

import mmreplay
from mmreplay import fields
from mmreplay.disk.codecs import CODECS, Codec
from mmreplay.disk.codecs.base import LITTLE_ENDIAN, Encoded, with_checksum
from mmreplay.fields.base import Field
from mmreplay.fields.holder import ArraySchema
from mmreplay.kernel.interface import COLUMN, Slot
from mmreplay.store import manifest

pytestmark = pytest.mark.usefixtures("no_fsync", "both_paths")


class Gzip(Codec):
    name = label = "gzip"
    chunk_bytes = 4096

    def compress(self, spec, chunks):
        return Encoded.of(with_checksum(zlib.compress(chunk, wbits=31)) for chunk in chunks)

    def decompress(self, spec, data, out):
        return zlib.decompress(data, 31)

    def plain_size(self, data):
        return int.from_bytes(data[-4:], "little")

    def zarr_codecs(self, spec):
        return [LITTLE_ENDIAN, {"name": "gzip", "configuration": {"level": 6}}]


class Bits(Field):
    """Masks of 64 flags, as one bit each."""

    kind = "bits"

    @classmethod
    def takes(cls, leaf, others):
        return (leaf.dtype, leaf.shape) == (bool, (64,))

    @classmethod
    def arrays(cls, leaf):
        return [ArraySchema(f"bits_{leaf.name}", np.dtype(np.uint8), (8,))]

    def convert(self, values, batched):
        return np.packbits(values, axis=-1)

    def slot(self, leaf):
        return Slot(COLUMN, np.dtype(np.uint8), (8,), column=f"bits_{leaf.name}")

    def read(self, reading, leaf, ids, column):
        return np.unpackbits(column, axis=-1).view(bool)


def check_every_tool(path, name, values):
    mmreplay.compact(path, path.with_name("compacted"))
    mmreplay.repair(path, path.with_name("repaired"))
    for store in (path, path.with_name("compacted"), path.with_name("repaired")):
        assert mmreplay.verify(store) == []
        reader = mmreplay.open(store)
        np.testing.assert_array_equal(reader.get(reader.ids)[name], values[reader.ids])
        np.testing.assert_array_equal(reader.get_sequences(60, 3)[name], values[60:63])


def test_a_new_codec(path, monkeypatch):
    monkeypatch.setitem(CODECS, "gzip", Gzip())
    frames = np.arange(100, dtype=np.uint8)[:, None, None] + np.eye(32, dtype=np.uint8)
    with mmreplay.ReplayBuffer(path, 50, codecs="gzip") as buffer:
        buffer.extend(frames)
    check_every_tool(path, "obs", frames)
    assert mmreplay.inspect(path)["fields"][0]["codec"] == "gzip"
    np.testing.assert_array_equal(zarr.open_array(path / manifest.read(path).group / "frames_obs")[99], frames[99])


def test_a_new_kind_of_field(path, monkeypatch):
    for place, kind in {"bits": Bits, **fields.KINDS}.items():
        monkeypatch.delitem(fields.KINDS, place, raising=False)
        monkeypatch.setitem(fields.KINDS, place, kind)
    masks = np.random.default_rng(0).random((100, 64)) < 0.5
    with mmreplay.ReplayBuffer(path, 50) as buffer:
        buffer.extend(np.arange(99), extras={"mask": masks[:99]})
        buffer.add(99, extras={"mask": masks[99].tolist()})
    check_every_tool(path, "mask", masks)
    assert manifest.read(path).arrays["bits_mask"].spec.shape == (8,)
