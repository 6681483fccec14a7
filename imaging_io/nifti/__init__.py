"""Volumes that are one file each, NIfTI or NRRD: a header, then the voxels."""
