"""The parts of the build that pyproject.toml cannot express: the optional kernel and the renamed CLI package."""

from glob import glob

from setuptools import Extension, find_packages, setup

setup(
    packages=[*find_packages(include=["mmreplay*"]), "mmreplay_cli"],
    package_dir={"mmreplay_cli": "cli"},
    ext_modules=[
        Extension(
            "mmreplay.kernel._native",
            sources=sorted(glob("mmreplay/kernel/*.c")),
            depends=sorted(glob("mmreplay/kernel/*.h")),
            extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-ffp-contract=off", "-pthread"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
