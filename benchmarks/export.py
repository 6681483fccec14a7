"""Times the export of CT volumes as NIfTI beside nibabel's writer, and gives a worker's memory.

python -m benchmarks.export --data SAMPLE_DATA [--volumes 8]
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from pydicom import uid

from benchmarks.dicom_inputs import SERIES_SLICES, real_slices, write_scans
from benchmarks.measure import Cost, least_ms, measure, microtome, print_table, with_worker_peak
from imaging_io import open_dataset


def make_volumes(folder: Path, templates: list[list[bytes]], volumes: int, slices: int) -> Path:
    scans = write_scans(folder / "scans", templates, volumes * slices, slices)
    measure(microtome("dicom", input=scans, output=folder / "volumes", unit="volume", workers=1))
    shutil.rmtree(scans)
    return folder / "volumes"


def export(source: Path) -> tuple[Cost, float]:
    output = source.with_name("files")
    command = microtome("export", input=source, output=output, to="nifti", workers=1)
    return with_worker_peak(command, lambda: shutil.rmtree(output, ignore_errors=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--volumes", type=int, default=8)
    arguments = parser.parse_args()
    templates = real_slices(arguments.data, uid.ExplicitVRLittleEndian)
    with tempfile.TemporaryDirectory() as scratch:
        start_up, idle_mb = export(make_volumes(Path(scratch, "tiny"), templates, 1, 2))
        source = make_volumes(Path(scratch, "full"), templates, arguments.volumes, SERIES_SLICES)
        cost, peak_mb = export(source)
        image = open_dataset(source)[0]["image"][..., 0]
        plain = least_ms(lambda one: nibabel.Nifti1Image(one.T, np.eye(4)).to_filename(f"{scratch}/a.nii.gz"), [image])
    print(f"Volumes of {image.shape}, {image.nbytes / 1e6:.0f} MB; start-up of {start_up.cpu:.1f} CPU s left out")
    row = [cost.less(start_up).cpu / arguments.volumes, plain / 1000, (peak_mb - idle_mb) * 1e6 / image.nbytes]
    print_table(["export, CPU s a volume", "nibabel's writing alone", "a worker's added memory, in records"], [row])


if __name__ == "__main__":
    main()
