"""Composite transforms."""
