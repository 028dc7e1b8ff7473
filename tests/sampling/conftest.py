import pytest


@pytest.fixture(autouse=True)
def small_stores_on_both_paths(both_paths, no_fsync, tiny_chunks):
    pass
