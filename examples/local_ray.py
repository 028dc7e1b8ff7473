"""A Ray cluster for trying things out, which stays on the loopback interface and contacts no other host."""

import os
import secrets
import signal
import site
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

TOKEN = secrets.token_hex(32)  # Ray keeps a process's first token, so each cluster that it starts needs the same.


@contextmanager
def local_cluster(cpus):
    """Start a cluster, and shut it down afterwards."""
    with TemporaryDirectory(prefix="ray", dir="/tmp") as home:  # Ray's socket paths must be short.
        # Unless it finds this file, Ray asks the clouds' metadata services where it is, even with usage stats off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_AUTH_TOKEN": TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Despite its name this applies on Linux too. Without it, Ray finds its address by a route to 8.8.8.8.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with mock.patch.dict(os.environ, settings):
            import ray

            # Ray reads the last of those once, and may have been imported already.
            with mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
                handler = signal.getsignal(signal.SIGTERM)
                try:
                    ray.init("local", num_cpus=cpus, include_dashboard=False, object_store_memory=2**27, _temp_dir=home)
                    yield
                finally:
                    ray.shutdown()
                    signal.signal(signal.SIGTERM, handler)  # Ray leaves its own behind.
