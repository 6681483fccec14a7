"""The files of a PCA job's folder. model.json is written last, so its presence means complete."""

import re
import uuid

from imaging_io import storage
from imaging_io.dataset.manifest import WORK_FOLDER
from imaging_io.errors import UsageError
from transforms.pca.model import MODEL_NAME, Model
from transforms.pca.settings import PCASettings

PLOT_NAME = "pca.png"
_WORK_FILES = rf"{WORK_FOLDER}/(features-\d+\.parquet|moments-\w+\.npy|refusal\.txt)"
_OURS = re.compile(rf"(model\.json|pca\.png|scores/scores-\d+\.parquet|{_WORK_FILES})(\.\w+\.partial)?")


def scores_path(output: str, number: int) -> str:
    return storage.join(output, "scores", f"scores-{number:06}.parquet")


def staged_path(output: str, number: int) -> str:
    """Features that were costly to parse or decode, kept between the two passes."""
    return storage.join(output, WORK_FOLDER, f"features-{number:06}.parquet")


def new_spill_path(output: str) -> str:
    return storage.join(output, WORK_FOLDER, f"moments-{uuid.uuid4().hex}.npy")


def check_output(settings: PCASettings) -> None:
    """Refuses a folder with others' files, or with finished results that are not to be overwritten."""
    output = settings.output
    if storage.stat(output):
        raise UsageError(f"--output names the file {output}. Name a folder.")
    names = [file.path[len(output) + 1 :] for file in storage.walk_within(output)]
    if foreign := [name for name in names if not _OURS.fullmatch(name) and not name.endswith(".DS_Store")]:
        raise UsageError(f"{output} holds {min(foreign)}, which this job did not write. Name a new or empty folder.")
    if MODEL_NAME in names:
        try:
            Model.read(output)
        except UsageError:
            raise UsageError(
                f"{output} holds a {MODEL_NAME} that this job did not write. Name another folder."
            ) from None
    if MODEL_NAME in names and settings.mode == "error":
        raise UsageError(f"{output} already holds results. Pass --mode=overwrite to replace them.")
    if any(f"{path}/".startswith(f"{output}/") for path in (*settings.input, settings.model)):
        raise UsageError(f"--input and --model must lie outside {output}, whose files are replaced. Name another.")


def withdraw_model(output: str) -> None:
    """Earlier results stop counting as complete before their scores are written over."""
    storage.delete([storage.join(output, MODEL_NAME)])


def sweep(output: str, chunks: int) -> None:
    """Deletes our files but the plot and the scores of this many chunks."""
    kept = {storage.join(output, PLOT_NAME), *(scores_path(output, number) for number in range(chunks))}
    ours = [file.path for file in storage.walk_within(output) if _OURS.fullmatch(file.path[len(output) + 1 :])]
    storage.delete(path for path in ours if path not in kept)
