"""NIfTI and NRRD scans, with their label maps, as slices, volumes or patches."""
