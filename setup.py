"""Beam's --setup_file needs this file; everything is declared in pyproject.toml."""

from setuptools import setup

setup()
