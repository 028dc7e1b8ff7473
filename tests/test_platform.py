import signal
import subprocess
import sys

import pytest
from mmreplay_cli import main

AS_ON_WINDOWS = """
import os, sys
sys.platform = "win32"
del os.sysconf, os.fork, os.register_at_fork
sys.modules["fcntl"] = sys.modules["resource"] = None
import mmreplay
"""


def test_importing_on_windows_says_in_one_line_what_is_supported():
    result = subprocess.run([sys.executable, "-c", AS_ON_WINDOWS], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.count("Traceback") == 1
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: mmreplay runs on Linux and macOS")
    assert "WSL" in last_line


def test_the_command_says_the_same(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.delattr(signal, "SIGHUP")
    with pytest.raises(SystemExit, match=r"error: mmreplay runs on Linux and macOS.*WSL"):
        main(["inspect", "store"])
