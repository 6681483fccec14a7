"""Refuses a job under --like whose pixels would not be those of its model dataset."""

from imaging_io.dataset.manifest import Manifest
from imaging_io.errors import UsageError
from transforms.core.chain import step_kinds
from transforms.core.like import job_settings, model_manifest, stored_recipe
from transforms.core.settings import Settings
from transforms.output.provenance import Provenance


def check_like(settings: Settings, now: Provenance) -> None:
    """An entry NAME of `pixels` may differ only where the user changed the setting NAME, or one named NAME_*."""
    if not (folder := getattr(settings, "like", None)):
        return
    model = model_manifest(folder)
    cause = _other_release(model, settings, now) or _other_steps(model, now) or _other_files(model, settings, now)
    if cause:
        raise UsageError(f"--like={folder} {cause}.")


def _other_release(model: Manifest, settings: Settings, now: Provenance) -> str | None:
    if model.pixels["version"] != now.pixels["version"]:
        return (
            "was made by a release of Microtome that gives other pixels (CHANGELOG.md says which). Use that release, "
            "or build the dataset anew"
        )
    if unknown := sorted(job_settings(model)[0].keys() - settings.declared().keys()):
        return (
            f"was made with --{unknown[0]}, which this job lacks. Use the release and the settings class that made it"
        )
    return None


def _other_steps(model: Manifest, now: Provenance) -> str | None:
    steps = [step for step in model.steps if step != "Repack"]
    remaining = iter(step_kinds(now.steps))
    if not all(kind in remaining for kind in step_kinds(steps)):  # in this order; the user may add more
        return (
            f"was made by the steps {' | '.join(steps)}, but this pipeline has {' | '.join(now.steps)}. "
            "Give `like` to the settings of the pipeline that made it, and run that"
        )
    stored, own_code = model.pixels.get("own_code"), now.pixels.get("own_code")
    only_adds_steps = stored is None and len(now.steps) > len(steps)
    if (stored != own_code or own_code == "") and not only_adds_steps:
        name = job_settings(model)[0].get("recipe_version")
        remedy = f"Give recipe_version={name!r} if it is the same" if name else "Restore it, with no recipe_version"
        return f"was made by a step of your own that has changed, or cannot be compared. {remedy}"
    return None


def _other_files(model: Manifest, settings: Settings, now: Provenance) -> str | None:
    recipe = stored_recipe(model, type(settings), settings.declared())
    changed = [
        name
        for name, found in settings.declared().items()
        if getattr(settings, name) != recipe.get(name, found.default)
    ]
    for entry in sorted({*model.pixels, *now.pixels} - {"own_code"}):
        is_explained = any(f"{name}_".startswith(f"{entry}_") for name in changed)
        if model.pixels.get(entry) != now.pixels.get(entry) and not is_explained:
            return (
                f"was made when --{entry}={recipe.get(entry)} had other contents than it has now. Restore them, or "
                "name a copy of the original"
            )
    return None
