"""Vectors from a frozen encoder. Only `model` and `server` import PyTorch, and they run in a process of their own."""
