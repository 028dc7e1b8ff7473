import pytest

pytest.register_assert_rewrite("tests.crossing.events", "tests.crossing.history", "tests.crossing.oracle")
