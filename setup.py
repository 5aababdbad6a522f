"""Installs the four top-level folders as subpackages of the `fedbeam` namespace."""

from setuptools import find_packages, setup

LAYERS = ["protos", "core", "transforms", "pipelines"]

setup(
    packages=[
        f"fedbeam.{name}" for name in find_packages(include=[*LAYERS, *(f"{x}.*" for x in LAYERS)])
    ],
    package_dir={f"fedbeam.{layer}": layer for layer in LAYERS},
    package_data={"": ["py.typed", "*.pyi", "*.proto", "*.html", "*.css"]},
)
