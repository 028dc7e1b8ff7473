"""The parts of the build that pyproject.toml cannot express: the optional kernel and the renamed CLI package."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, find_packages, setup

STABLE_ABI = sys.version_info >= (3, 11)  # It has had the buffer protocol since then.
KERNEL = Extension(
    "mmreplay.kernel._native",
    sources=sorted(glob("mmreplay/kernel/*.c")),
    depends=sorted(glob("mmreplay/kernel/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
    extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-ffp-contract=off", "-pthread"],
    extra_link_args=["-pthread"],
    py_limited_api=STABLE_ABI,
    optional=True,
)
HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")  # The kernel relies on it.

setup(
    packages=[*find_packages(include=["mmreplay*"]), "mmreplay_cli"],
    package_dir={"mmreplay_cli": "cli"},
    ext_modules=[KERNEL] if HAS_GIL else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI and HAS_GIL else {},
)
