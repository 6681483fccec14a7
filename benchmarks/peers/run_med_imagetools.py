"""Each series and its RTSTRUCT to two NIfTI files by med-imagetools. Takes SCANS STRUCTURE_SETS OUTPUT.

Its own command would first crawl the folder, and then write a file for each structure. This asks less of it.
"""

import sys
from pathlib import Path

import SimpleITK
from imgtools.coretypes import ROIMatcher, RTStructureSet, Scan

scans, drawn, output = map(Path, sys.argv[1:])
SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
output.mkdir()
for series in sorted(scans.glob("*/*")):
    scan = Scan.from_dicom(str(series))
    structures = RTStructureSet.from_dicom(drawn / f"{series.name}.dcm")
    masks = structures.get_vector_mask(scan, ROIMatcher(match_map={"all": [".*"]}, handling_strategy="separate"))
    for name, image in (("image", scan), ("mask", masks.to_sparse_mask())):
        SimpleITK.WriteImage(image, output / f"{series.name}_{name}.nii.gz", useCompression=True, compressionLevel=1)
