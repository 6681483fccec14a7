"""A decoder for JPEG 2000 as slide scanners write it. Sections, figures and tables are those of ITU-T T.800.

A worker imports only `plan` and `header`. The other modules are compiled, as parts of `decoder`.
"""
