"""File formats: slides, DICOM, label tables, shards, the dataset and its loaders. Imports without Beam."""
