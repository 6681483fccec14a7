"""Slideflow's way to the default job, on two processes. Prints the number of samples.

run_slideflow.py SLIDE OUTPUT
"""

import sys
from pathlib import Path

import slideflow as sf

if __name__ == "__main__":
    slide, output = sys.argv[1:]
    wsi = sf.WSI(slide, tile_px=256, tile_um=128)
    wsi.qc("otsu")
    wsi.extract_tiles(tfrecord_dir=output, img_format="jpg", normalizer="macenko", num_processes=2, report=False)
    print(f"samples={sf.io.get_tfrecord_length(str(next(Path(output).glob('*.tfrecords'))))}")
