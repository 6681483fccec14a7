"""Resize and Window, for the slices and volumes of any reader."""
