"""The files of a PCA job's folder. model.json is written last, so its presence means complete."""

import re
import uuid

from imaging_io import storage
from imaging_io.dataset.manifest import WORK_FOLDER
from imaging_io.errors import UsageError
from transforms.core.folder import delete_files, final_name, lies_within, list_files, refuse_foreign_files
from transforms.pca.model import MODEL_NAME, Model
from transforms.pca.settings import PCASettings

PLOT_NAME = "pca.png"
_WORK_FILES = rf"{WORK_FOLDER}/(features-\d+\.parquet|moments-\w+\.npy|refusal\.txt)"
_OURS = re.compile(rf"model\.json|pca\.png|scores/scores-\d+\.parquet|{_WORK_FILES}")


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
    refuse_foreign_files(output, lambda name: bool(_OURS.fullmatch(final_name(name))) or name.endswith(".DS_Store"))
    if storage.stat(storage.join(output, MODEL_NAME)):
        try:
            Model.read(output)
        except UsageError:
            raise UsageError(
                f"{output} holds a {MODEL_NAME} that this job did not write. Name another folder."
            ) from None
        if settings.mode == "error":
            raise UsageError(f"{output} already holds results. Pass --mode=overwrite to replace them.")
    if any(path and lies_within(path, output) for path in (*settings.input, settings.model)):
        raise UsageError(f"--input and --model must lie outside {output}, whose files are replaced. Name another.")


def withdraw_model(output: str) -> None:
    """Earlier results stop counting as complete before their scores are written over."""
    storage.delete([storage.join(output, MODEL_NAME)])


def sweep(output: str, chunks: int) -> None:
    """Deletes our files but the plot and the scores of this many chunks."""
    kept = {storage.join(output, PLOT_NAME), *(scores_path(output, number) for number in range(chunks))}
    ours = {storage.join(output, name) for name in list_files(output) if _OURS.fullmatch(final_name(name))}
    delete_files(sorted(ours - kept))
