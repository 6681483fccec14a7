"""Writes each job's Flex Template metadata from its settings: `python -m pipelines.flex FOLDER`."""

import argparse
import importlib
import json
from pathlib import Path
from typing import Any

from pipelines.cli.flags import help_text
from pipelines.runners.streams import tolerating_closed_output
from transforms.core.settings import Declaration, declarations

JOBS = {
    "wsi": "SlideSettings",
    "dicom": "DicomSettings",
    "nifti": "NiftiSettings",
    "pca": "PCASettings",
    "repack": "RepackSettings",
    "export": "ExportSettings",
}

_LOCAL_ONLY = ("workers", "plan_only")  # a launcher must write a job, and these would run one on its own machine
_NUMBERS = {int: r"[-+]?[0-9]+", float: r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"}
_WORKER_IMAGE = {
    "name": "sdk_container_image",
    "label": "Worker image",
    "helpText": "The image that workers run, normally this template's own. Without it they install from PyPI.",
    "isOptional": True,
}
_REQUESTER_PAYS = {
    "name": "requester_pays",
    "label": "Requester pays",
    "helpText": "Agree to pay for requests and transfer; on gs://, the project is billed.",
    "isOptional": True,
    "regexes": ["^(true|false)$"],
}


def metadata(job: str) -> dict[str, Any]:
    module = importlib.import_module(f"pipelines.{job}")
    settings = declarations(getattr(module, JOBS[job])).values()
    parameters = [_parameter(setting) for setting in settings if setting.name not in _LOCAL_ONLY]
    parameters += [_REQUESTER_PAYS, _WORKER_IMAGE]
    description = str(module.__doc__).splitlines()[0]
    return {"name": f"Microtome {job}", "description": description, "parameters": parameters}


def _parameter(setting: Declaration) -> dict[str, Any]:
    text = help_text(setting)
    parameter = {
        "name": setting.name,
        "label": setting.name.replace("_", " ").capitalize(),
        "helpText": f"{text[0].upper()}{text[1:]}.",
        "isOptional": not setting.required,
    }
    choices = ("true", "false") if setting.type is bool else setting.choices
    pattern = "|".join(choices) or _NUMBERS.get(setting.type)
    if pattern:
        parameter["regexes"] = [f"^({pattern})(, *({pattern}))*$" if setting.is_list else f"^({pattern})$"]
    return parameter


@tolerating_closed_output()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pipelines.flex", description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write JOB.json")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for job in JOBS:
        (folder / f"{job}.json").write_text(json.dumps(metadata(job), indent=2) + "\n")


if __name__ == "__main__":
    main()
