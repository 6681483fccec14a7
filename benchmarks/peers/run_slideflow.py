"""Slideflow's way to the default job, on two processes. Prints the number of samples.

run_slideflow.py SLIDE OUTPUT
"""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    slide, output = sys.argv[1:]
    os.chdir(Path(output).parent)  # it writes a log where it is imported
    import slideflow as sf

    wsi = sf.WSI(slide, tile_px=256, tile_um=128)
    wsi.qc("otsu")
    wsi.extract_tiles(tfrecord_dir=output, img_format="jpg", normalizer="macenko", num_processes=2, report=False)
    print(f"samples={sf.io.get_tfrecord_length(str(next(Path(output).glob('*.tfrecords'))))}")
