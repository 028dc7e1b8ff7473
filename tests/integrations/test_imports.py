import subprocess
import sys

import pytest

from mmreplay import integrations

LIBRARIES = {name: name for name in integrations.__all__} | {"sb3": "stable_baselines3"}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_nothing_is_imported_until_it_is_used():
    code = f"""
import sys, mmreplay.integrations
print(sys.modules.keys() & {set(LIBRARIES.values())})
print(mmreplay.integrations.gymnasium.record.__name__, "torch" in sys.modules)
"""
    assert python(code).split() == ["set()", "record", "False"]
    assert not hasattr(integrations, "tensorflow")


@pytest.mark.parametrize("name", integrations.__all__)
def test_a_missing_extra_is_named(name):
    code = f"""
import sys, mmreplay
sys.modules.update(dict.fromkeys({list(LIBRARIES.values())}))
try:
    import mmreplay.integrations.{name}
except mmreplay.MissingExtraError as error:
    print(error)
"""
    message = python(code)
    assert message.startswith(f"{LIBRARIES[name]} is not installed") and f"[{name}]" in message
