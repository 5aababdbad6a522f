"""Installs api/ as the package `fedbeam`, and the four layers as its subpackages."""

from setuptools import find_packages, setup

LAYERS = ["protos", "core", "transforms", "pipelines"]
SUBPACKAGES = find_packages(include=[*LAYERS, *(f"{layer}.*" for layer in LAYERS)])

setup(
    packages=["fedbeam", *(f"fedbeam.{name}" for name in SUBPACKAGES)],
    package_dir={"fedbeam": "api"} | {f"fedbeam.{layer}": layer for layer in LAYERS},
    package_data={"": ["py.typed", "*.pyi", "*.proto", "*.html", "*.css"]},
)
