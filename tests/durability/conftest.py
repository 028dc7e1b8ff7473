import pytest

from mmreplay import kernel
from tests.soak import COUNTS

needs_kernel = pytest.mark.skipif(kernel.active is kernel.reference, reason="the C kernel is not built")


class Depth:
    """How far a test goes: a seeded subset by default, and all the way under ``-m soak``."""

    def __init__(self, soak, record_property):
        self.soak = soak
        self._record_property = record_property

    def __call__(self, quick, soak):
        return soak if self.soak else quick

    def report(self, what, **counts):
        if self.soak:
            listed = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in counts.items())
            self._record_property(COUNTS, f"{what}: {listed}")


@pytest.fixture(params=["quick", pytest.param("soak", marks=pytest.mark.soak)])
def depth(request, record_property):
    return Depth(request.param == "soak", record_property)
