import pytest

from mmreplay import kernel

needs_kernel = pytest.mark.skipif(kernel.active is kernel.reference, reason="the C kernel is not built")


class Depth:
    """How far a test goes: a seeded subset by default, and all the way under ``-m soak``."""

    def __init__(self, soak):
        self.soak = soak

    def __call__(self, quick, soak):
        return soak if self.soak else quick

    def report(self, what, **counts):
        if self.soak:
            print(f"\n{what}: " + ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in counts.items()))


@pytest.fixture(params=["quick", pytest.param("soak", marks=pytest.mark.soak)])
def depth(request):
    return Depth(request.param == "soak")
