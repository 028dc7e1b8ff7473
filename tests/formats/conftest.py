import pytest


@pytest.fixture(autouse=True)
def _quick(no_fsync):
    """None of these tests is about durability."""
