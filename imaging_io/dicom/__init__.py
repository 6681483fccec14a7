"""DICOM images: headers, pixel decoding and the geometry of a series."""
