"""--like: the settings that a finished dataset's recipe stands for. Only a launcher reads them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from imaging_io.dataset.manifest import Manifest, finished_manifest
from imaging_io.errors import UsageError

# What these classes declare concerns one cohort's own files, and says nothing of how a scan becomes records.
_COHORT_CLASSES = ("LabelSettings", "SplitSettings", "RegionSettings", "AnnotationSettings", "ScanRegionSettings")
_ALTERNATIVES = {"mpp": "magnification", "magnification": "mpp"}
_STORAGE = ("format", "encoding", "layout")


def declaring_class(settings_class: type, name: str) -> type:
    return next(base for base in reversed(settings_class.__mro__) if name in inspect.get_annotations(base))


def model_manifest(folder: str) -> Manifest:
    try:
        return finished_manifest(folder)
    except UsageError as error:
        raise UsageError(f"--like: {error}") from None


def job_settings(manifest: Manifest) -> list[Mapping[str, Any]]:
    """Those of the job that read the scans, then of each repack since."""
    return [*(earlier["settings"] for earlier in manifest.facts.get("repacked_from", ())), manifest.settings]


def stored_recipe(manifest: Manifest, settings_class: type, declared: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with which one job gives this dataset's records. `declared` has the class's declarations."""
    first, *repacks = job_settings(manifest)
    stored = {"stain": "none", **first}  # a chain without StainNormalize stores no stain
    for repack in repacks:
        changed = (name for name in repack.keys() & declared.keys() if repack[name] not in (None, []))
        stored |= {
            name: repack[name]
            for name in changed
            if name in _STORAGE or (name != "seed" and repack[name] != declared[name].default)
        }
    if any(job["encoding"] == "jpeg" for job in (first, *repacks)):
        stored |= {"encoding": "jpeg", "layout": "hwc"}  # no repack undoes that loss
    return {
        name: declaration.convert(stored[name])
        for name, declaration in declared.items()
        if name in stored
        and declaration.scope != "run"
        and name != "recipe_version"  # it vouches for code, which only the user can do
        and declaring_class(settings_class, name).__name__ not in _COHORT_CLASSES
    }


def with_recipe(settings_class: Any, declared: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What was given, on top of the recipe of the dataset that `like` names."""
    folder = given["like"]
    manifest = model_manifest(folder)
    if manifest.kind != settings_class.kind:
        raise UsageError(
            f"--like={folder} holds {manifest.kind}, but this job reads {settings_class.kind}. "
            "Run the job that made it, or name another dataset."
        )
    if not given.keys() & {"encoding", "layout"}:
        _check_one_encoding(folder, manifest)

    def implied(name: str, values: Mapping[str, Any]) -> Any:
        found = settings_class.implied({other: value for other, value in values.items() if other != name})
        return declared[name].convert(found[name]) if name in found else declared[name].default

    recipe = stored_recipe(manifest, settings_class, declared)
    values = _overridden(recipe | _mask_recipe(manifest, recipe, declared, given), given, implied)
    if values.get("center", "").lower() == "mean":
        if "mean" not in manifest.facts:
            raise UsageError(f"--center=mean takes the mean of --like={folder}, which stores none. Give a number.")
        values["center"] = repr(manifest.facts["mean"])
    return values


def _mask_recipe(
    manifest: Manifest, recipe: Mapping[str, Any], declared: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """A cohort with annotations gets masks whose values mean the same. A new scan without any has no mask to store."""
    first, found = job_settings(manifest)[0], dict[str, Any]()
    finds_its_own = manifest.kind == "nifti"  # label maps lie among the scans
    if not (first.get("annotations") or finds_its_own):
        return found
    if not given.get("annotations") and "mask" in recipe.get("store", ()):
        found["store"] = tuple(name for name in recipe["store"] if name != "mask")
    if (given.get("annotations") or finds_its_own) and (manifest.kind != "slides" or first["roi"] in ("mask", "boxes")):
        found |= {name: declared[name].convert(first[name]) for name in ("roi", "roi_classes")}
    return found


def _overridden(
    recipe: Mapping[str, Any], given: Mapping[str, Any], implied: Callable[[str, Mapping[str, Any]], Any]
) -> dict[str, Any]:
    """A stored value that only followed from others, as a tile's size does from a sample's, follows them anew."""
    values = {**recipe, **given}
    for name in (name for name in recipe if name not in given):
        if given.get(_ALTERNATIVES.get(name, "")) is not None:
            values[name] = None
        elif recipe[name] == implied(name, recipe):
            values[name] = implied(name, values)
    return values


def _check_one_encoding(folder: str, manifest: Manifest) -> None:
    is_jpeg = [job["encoding"] == "jpeg" for job in job_settings(manifest)]
    losses = sum(now and not before for before, now in zip([False, *is_jpeg], is_jpeg, strict=False))
    is_embedded_late = any(job.get("encoder") and any(is_jpeg[:at]) for at, job in enumerate(job_settings(manifest)))
    if losses > 1 or is_embedded_late or (losses and manifest.settings["layout"] != "hwc"):
        raise UsageError(
            f"--like={folder} was JPEG, and was then embedded, repacked as --layout=chw or compressed again, which "
            f"no single job repeats. Use --like={manifest.facts['repacked_from'][0]['path']}, and repack the result "
            "in the same way."
        )
