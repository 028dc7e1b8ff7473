import pytest
from hypothesis import HealthCheck, settings

from mmreplay.storage import fs, geometry, heap, kernel

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["kernel", "numpy"])
def both_paths(request, monkeypatch):
    """Run the test with the C kernel and without it."""
    if request.param == "numpy":
        monkeypatch.setattr(kernel, "native", None)
    elif kernel.native is None:
        pytest.skip("the C kernel is not built")
    return request.param


@pytest.fixture
def no_fsync(monkeypatch):
    """For tests that write many small stores, and are not about durability."""
    monkeypatch.setattr(fs, "_sync", lambda descriptor: None)


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Shrink chunks and blocks, so that a few dozen small steps cross every kind of boundary."""
    monkeypatch.setattr(geometry, "_CHUNK_BYTES", {"raw": 64, "lz4hc": 2400, "zstd": 4800})
    monkeypatch.setattr(geometry, "_COLUMN_CHUNK_ROWS", (4, 4))
    monkeypatch.setattr(heap, "_BLOCK_BYTES", 4800)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"
