"""Pure array functions: no Beam, no files."""
