"""`python -m tests.held JOB FLAGS` is the job's command, held after its first unit so that a test can strike in time.

It goes on once a file named `go` lies beside its --input.
"""

import runpy
import sys
from pathlib import Path

from tests.commands import wait_for
from transforms.core.receipts import receipt_folder
from transforms.output import write


def write_unit_when_free(run, batch, *more, write_unit=write.write_unit):
    go = Path(run.settings.input[0]).with_name("go")
    if any(not receipt.suffix for receipt in Path(receipt_folder(run)).glob("*")):
        wait_for(go.exists)
    return write_unit(run, batch, *more)


if __name__ == "__main__":
    write.write_unit = write_unit_when_free  # workers are forked, so they have it too
    runpy.run_module(f"pipelines.{sys.argv.pop(1)}", run_name="__main__")
