"""What benchmarks/dicom.py compares with: `python ct_recipes.py monai|monai_volumes|classic SCANS LABELS OUTPUT`."""

import csv
import sys
from pathlib import Path


def monai(files: list[Path], labels: Path, output: Path) -> None:
    """Load, resize and scale. It joins no labels and writes nothing."""
    import torch
    from monai import transforms

    torch.set_num_threads(1)
    recipe = transforms.Compose(
        [
            transforms.LoadImage(image_only=True, reader="PydicomReader"),
            transforms.Lambda(lambda image: image.reshape(1, *image.shape[:2])),
            transforms.Resize((224, 224), mode="bilinear"),
            transforms.ScaleIntensityRange(-1000, 400, -0.25, 0.75, clip=True),
        ]
    )
    for file in files:
        assert recipe(file).shape == (1, 224, 224)


def monai_volumes(files: list[Path], labels: Path, output: Path) -> None:
    """Loads each folder as a volume, and resamples it to 1 mm."""
    import torch
    from monai import transforms

    torch.set_num_threads(1)
    load = transforms.LoadImage(image_only=True, ensure_channel_first=True, reader="PydicomReader")
    for folder in {file.parent for file in files}:
        assert transforms.Spacing((1, 1, 1), dtype=torch.float32)(load(folder)).ndim == 4


def classic(files: list[Path], labels: Path, output: Path) -> None:
    """pydicom with GDCM, OpenCV and TensorFlow's writer."""
    import cv2
    import numpy as np
    import pydicom
    import tensorflow as tf

    cv2.setNumThreads(1)
    with labels.open() as stream:
        label_of = {row["SOPInstanceUID"]: int(row["pe_present_on_image"]) for row in csv.DictReader(stream)}
    output.mkdir()
    with tf.io.TFRecordWriter(str(output / "train.tfrecord")) as writer:
        for file in files:
            scan = pydicom.dcmread(file)
            stored = scan.pixel_array.astype(np.float32)
            hounsfield = np.maximum(stored * np.float32(scan.RescaleSlope) + np.float32(scan.RescaleIntercept), -1000)
            unit = ((cv2.resize(hounsfield, (224, 224)) + 1000) / 1400).clip(0, 1)
            image = np.repeat((unit - 0.25)[..., None], 3, axis=2)
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(image.tobytes())
            example.features.feature["label"].int64_list.value.append(label_of[scan.SOPInstanceUID])
            writer.write(example.SerializeToString())


if __name__ == "__main__":
    name, scans, table, folder = sys.argv[1:]
    {"monai": monai, "monai_volumes": monai_volumes, "classic": classic}[name](
        sorted(Path(scans).rglob("*.dcm")), Path(table), Path(folder)
    )
