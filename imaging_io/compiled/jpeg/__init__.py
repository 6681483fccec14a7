"""The commonest kinds of JPEG, with the very results of libjpeg. Sections and figures are those of ITU-T T.81.

A worker imports only `decoding`, `encoding`, `header` and `layout`. The other modules are compiled.
"""
