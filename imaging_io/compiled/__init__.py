"""Codecs written for numba, and the means to run them without it.

Importing numba would cost each worker a second and 120 MB. So a child process compiles a module once for each machine,
and workers load the machine code through `loading`. They import only the modules here that do not import numba.
"""
