"""Writes a finished dataset in the layouts that other tools read."""
