"""Refuses an append that would mix two kinds of records."""

from imaging_io.dataset.manifest import Manifest
from imaging_io.errors import UsageError
from transforms.core.chain import step_kinds
from transforms.core.run import Run
from transforms.output.append.earlier import Earlier
from transforms.output.provenance import Provenance


def check_appendable(run: Run, reader: Run, now: Provenance) -> None:
    earlier = Earlier(run)
    # A reader passes over the sources that its own dataset holds, so every writer's must hold just those.
    if (run.appending and run.base) != (reader.appending and reader.base):
        raise UsageError(
            f"{earlier.folder} and {reader.settings.output} were not last written together, so one pipeline cannot "
            "append to both. Use --mode=overwrite for both, or a pipeline for each."
        )
    if (standing := earlier.manifest) is None:
        return
    if "repacked_from" in standing.facts:
        raise UsageError(
            f"{earlier.folder} was made by repack. Append to the dataset that it came from, and repack that."
        )
    if standing.kind != run.settings.kind:
        raise UsageError(
            f"{earlier.folder} holds {standing.kind}, so {run.settings.kind} cannot be appended. Use another --output."
        )
    if changes := _changed_settings(run, standing, now):
        raise UsageError(
            f"--mode=append needs the settings that made {earlier.folder}, but {'; '.join(changes)}. "
            "Restore them, or use --mode=overwrite."
        )
    if cause := _other_pixels(standing, now):
        raise UsageError(f"{earlier.folder} {cause}, use another --output, or build it anew with --mode=overwrite.")


def _changed_settings(run: Run, standing: Manifest, now: Provenance) -> list[str]:
    declared = run.settings.declared()
    return [
        f"--{name} was {stored!r} and is now {value!r}"
        for name, value in now.settings.items()
        if declared[name].scope == "records"
        and (stored := standing.settings.get(name, value)) != value
        # Annotations, masks and a stain target may have moved along with the scans.
        and not (declared[name].is_path(stored) and declared[name].is_path(value))
    ]


def _other_pixels(standing: Manifest, now: Provenance) -> str | None:
    stored, own_code = standing.pixels, now.pixels.get("own_code")
    if stored["version"] != now.pixels["version"]:
        return (
            "was made by a release of Microtome that gives other pixels (CHANGELOG.md says which). Append with that "
            "release"
        )
    if step_kinds(standing.steps) != step_kinds(now.steps):
        was, is_now = " | ".join(standing.steps), " | ".join(now.steps)
        return f"was made by the steps {was}, but this pipeline has {is_now}. Restore them"
    if stored.get("stain_target") != now.pixels.get("stain_target"):
        return "was normalised to another image than --stain_target holds now. Restore that image"
    if stored.get("encoder") != now.pixels.get("encoder"):
        return "was embedded with other weights, or by another recipe, than this encoder has. Restore that encoder"
    if stored.get("own_code") != own_code or own_code == "":
        return (
            "was made by a step of your own that has changed, or cannot be compared, and has no recipe_version to "
            "vouch for it. Restore the step"
        )
    return None
