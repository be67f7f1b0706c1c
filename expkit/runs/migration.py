"""Upgrades format 1 to format 2 as it is read. No other module knows format 1, and reading rewrites no file.

Releases 0.1.2 and 0.2.0 both wrote format 1. Only 0.2.0 stored origins, and those lack files, parents and packages.
Each function takes the JSON value of one kind of file, in either format, and returns it in format 2.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from expkit import redaction
from expkit.config import reads
from expkit.config.settings import Place, Setting, Settings
from expkit.parameters import Role
from expkit.runs import code_inputs, origin
from expkit.runs.origin import Training

Json = dict[str, Any]

_NO_FILES = "An earlier version of expkit did not record the files, parents and packages behind this result."
_OTHER_PIXELS = "An earlier version of expkit read this run's images, and gave them other pixels than this one does."
_OTHER_FILL = (
    "An earlier version of expkit gave NaN and no-data pixels the lowest level or their stored value. If this run's "
    "images have any, it now gets other pixels."
)
_OTHER_VOXELS = (
    "An earlier version of expkit mirrored scans that have neither qform nor sform, and kept masks of 1 and of 255 "
    "apart. If this run's scans are such, it now gets other voxels. Its mirroring and normalisation remain as planned."
)
_OTHER_LOSS = "An earlier version of expkit left regularizers and add_loss terms out of the evaluation loss."
_SAMPLED_DATA = re.compile(r"dataset\.(tfds\b|cifar10_c\b|from_tf_data\.examples \d)")


def record(stored: Json) -> Json:
    """Upgrades run.json."""
    if stored["format_version"] > 1:
        return stored
    stored = _without_secrets(stored)
    upgraded: Json = stored | {"format_version": 2, "divided_by": "name"}
    upgraded |= {"origin": _training(stored["origin"])} if stored.get("origin") else _origin_from_attempts(stored)
    components = " ".join(stored.get("settings", {}))
    if "dataset.image_folder." in components:
        gap = _OTHER_PIXELS if stored.get("reader", 1) == 1 else _OTHER_FILL
        upgraded["origin"]["gaps"] = [*upgraded["origin"]["gaps"], gap]
    if "dataset.nifti." in components:
        upgraded["origin"]["gaps"] = [*upgraded["origin"]["gaps"], _OTHER_VOXELS]
    if _former_loss(stored.get("settings", {})):
        upgraded["origin"]["gaps"] = [*upgraded["origin"]["gaps"], _OTHER_LOSS]
    return upgraded


def manifest(stored: Json) -> Json:
    """Upgrades a checkpoint's manifest. Its memory has the whole config of a parent or teacher."""
    if stored["format_version"] > 1:
        return stored
    weights = _training(_without_secrets(stored["origin"])) if stored.get("origin") else None
    upgraded = {"origin": weights, "memory": stored["memory"] | _mirroring(stored["data"]), "data": stored["data"]}
    return stored | {"format_version": 2, "seen": None} | _data_infos(upgraded)


def evaluation(stored: Settings) -> Settings:
    """Upgrades origins/evaluation.json, whose sets did not say whether they are test splits. Their `split` tells."""
    if all("is_test" in entry for key, entry in stored.items() if re.fullmatch(r"evaluation data '[^ ]+'", key)):
        return stored
    inputs = _without_sampled_checksums(_without_secrets(stored))
    for name in origin.sets_of(inputs):
        factory = re.search(f"'{re.escape(name)}': @([\\w./]+)", stored["Experiment.eval_data"]["value"])
        split = stored.get(f"{factory[1]}.split") if factory else None
        origin.mark_set(inputs, name, bool(split and "test" in split["value"]))
    return inputs


def result_origin(stored: Json) -> Json:
    """Upgrades origins/result_<step>.json, which had no version."""
    if "format_version" in stored:
        return stored
    stored = _without_secrets(stored)
    evaluation = _inputs(stored["evaluation"])
    for key, entry in list(evaluation.items()):
        if "whole" in entry:  # Any part of the module may have served evaluation.
            name = code_inputs.EVALUATION + key.removeprefix(code_inputs.TRAINING)
            evaluation[name] = Setting(value=entry["value"], role="evaluation", default=True, whole=entry["whole"])
    return stored | {"format_version": 2, "weights": _training(stored["weights"]), "evaluation": evaluation}


def best_origin(stored: Settings) -> Settings:
    """Upgrades best/origin.json, which did not name the release."""
    return stored if code_inputs.RELEASE in stored else stored | _former_loss(stored)


def sweep(stored: Json) -> Json:
    """Upgrades sweep.json. A search outside a study had one database, and any trial could have a mixed history."""
    if stored["format_version"] > 1:
        return stored
    stored = _without_secrets(stored)
    database = "search.db" if stored["is_search"] else None
    trials = [entry | {"search": entry.get("search") or database, "allows_changes": True} for entry in stored["trials"]]
    return stored | {"format_version": 2, "divided_by": "name", "trials": trials}


def study(stored: Json) -> Json:
    """Upgrades study.json."""
    return stored if stored["format_version"] > 1 else _without_secrets(stored) | {"format_version": 2}


def mirror_index(stored: Json, read_log: Callable[[], bytes]) -> Json:
    """Upgrades the index of a mirror's copy. At first only the log had the run's path, and a sweep had no id."""
    if "began" in stored:
        return stored
    logged = () if "owner" in stored else re.findall(r" INFO Run directory: (.*)", read_log().decode(errors="replace"))
    owner = {"path": logged[-1] if logged else stored.get("owner", {}).get("path", "")}
    if attempts := (stored["record"] or {}).get("attempts"):
        owner["host"] = attempts[-1].get("host", "")
    stored = stored | ({"id": owner["path"]} if "trials" in (stored["record"] or {}) else {})
    inputs = origin.for_training(_inputs(stored.get("inputs", {})))  # The others could hold a password.
    return stored | {"owner": owner, "began": owner["path"], "inputs": inputs}


def _without_secrets(value: Any) -> Any:
    """Returns a copy of a JSON value. Settings, their changes, commands and diffs all held secrets as they were."""

    def is_secret(key: str, text: Any) -> bool:
        return isinstance(text, str) and text[:1] in ("'", '"') and redaction.is_secret(key, text[1:-1])

    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if not isinstance(value, dict):
        return redaction.hide_parts(value) if isinstance(value, str) else value
    if {"key", "old", "new"} <= value.keys():
        value = value | {
            side: repr(redaction.HIDDEN) for side in ("old", "new") if is_secret(value["key"], value[side])
        }
    return {
        key: item if key == "name" else _without_secrets(item)  # A trial's name is its folder's.
        for key, item in value.items()
        if not (isinstance(item, dict) and is_secret(key, item.get("value")))
    }


def _training(stored: Json) -> Json:
    """Upgrades the origin of weights that release 0.2.0 stored."""
    return stored | {"inputs": _inputs(stored["inputs"]) | _release("0.2.0"), "gaps": [_NO_FILES]}


def _inputs(stored: Settings) -> Settings:
    """A module had one hash, and a path stood for its content."""
    inputs = _without_sampled_checksums(stored) | _former_loss(stored)
    for key, entry in stored.items():
        if key.startswith(code_inputs.TRAINING):
            inputs[key] = entry.copy()
            inputs[key]["whole"] = entry["value"]
        elif entry["role"] != "operating" and not origin.is_dataset_setting(key):
            for index in range(entry["value"].count("'/")):
                place = Place(setting=key, index=index, path=".", part=reads.CONTENT)
                inputs[origin.file_key(place)] = origin.file_entry(
                    origin.NOT_COMPARED, Role[entry["role"].upper()], place
                )
    return inputs


def _former_loss(stored: Settings) -> Settings:
    """Returns a mark for a run whose Keras model may have had losses of its own, which its score left out."""
    has_own_model = (
        "task.supervised.model" in stored or not stored.get("task.table.encoder", {"default": True})["default"]
    )
    mark = Setting(value="without the model's own losses", role="evaluation", default=True)
    return {origin.FORMER_MEANING + "loss": mark} if has_own_model else {}


def _without_sampled_checksums(stored: Settings) -> Settings:
    """They covered only the fingerprints' sample, and cannot be compared with those of all records."""
    is_sampled = any(_SAMPLED_DATA.search(f"{key} {entry['value']}") for key, entry in stored.items())
    return {
        key: entry for key, entry in stored.items() if not (is_sampled and origin.is_data(key) and entry["default"])
    }


def _release(version: str) -> Settings:
    return {code_inputs.RELEASE: Setting(value=f"{version} (format 1)", role="training", default=True)}


def _origin_from_attempts(stored: Json) -> Json:
    """Returns the `origin` and `settings` of a run of release 0.1.2, which knew only the bytes of imported modules."""
    settings, attempts = stored.get("settings", {}), stored.get("attempts", [])
    modules = (attempts[-1].get("modules") if attempts else None) or {}
    code = {
        code_inputs.TRAINING + name: Setting(value=digest[:8], role="training", default=True, whole=digest)
        for name, digest in modules.items()
    }
    inputs = _inputs(origin.for_training(settings)) | code | _release("0.1.2")
    training = Training(stored.get("id", ""), inputs, _changes(attempts), gaps=[origin.NOT_RECORDED])
    if stored.get("status") == "completed":
        # It recorded changed settings even if no step was left to train with them.
        trained = training.at(stored["step"])
        undone = {change["key"] for change in training.changes[len(trained.changes) :]} & settings.keys()
        settings = {key: entry for key, entry in settings.items() if key not in undone}
        settings |= {key: trained.inputs[key] for key in undone & trained.inputs.keys()}
        training = dataclasses.replace(trained, inputs=trained.inputs | code)
    return {"origin": training.as_json(), "settings": settings}


def _changes(attempts: Sequence[Mapping[str, Any]]) -> list[Json]:
    changes: list[Json] = []
    for earlier, attempt in itertools.pairwise(attempts):
        step = int(attempt["first_step"])
        made = [change for change in attempt.get("changes", ()) if change["role"] == "training"]
        made += [
            {"key": code_inputs.TRAINING + name, "old": digest[:8], "new": attempt["modules"][name][:8]}
            for name, digest in (earlier.get("modules") or {}).items()
            if (attempt.get("modules") or {}).get(name, digest) != digest
        ]
        # Going back makes the later changes apply from there. Before the first step there is nothing to change.
        changes = [{**change, "step": min(change["step"], step)} for change in changes]
        changes += [{"step": step, **{part: change.get(part) for part in ("key", "old", "new")}} for change in made]
        changes = changes if step else []
    return changes


def _mirroring(data: Json | None) -> Json:
    """Returns the axes that `task.segment` chose. It went by four words in the names, and did not remember them."""
    if not (scans := (data or {}).get("facts", {}).get("scans")):
        return {}
    words = {word for _, name in scans["structures"] for word in re.findall(r"[^\W\d_]+", name.casefold())}
    return {"mirror axes": [] if words & {"left", "right", "l", "r"} else [0]}


def _data_infos(value: Any) -> Any:
    """Upgrades every description of a data set in a JSON value. It had a `division` and its image decoder's version."""
    if isinstance(value, dict):
        if {"examples", "class_names", "division"} <= value.keys():
            facts = dict(value.get("facts", {}))
            if "decoder" in facts:
                facts["decoder"] = {key: item for key, item in facts["decoder"].items() if key != "version"}
                has_bands = facts["decoder"].get("stored_bands", 0) > 1  # They may have been a TIFF's pages.
                facts["decoder"] |= {"scales_deep": True, "pages": None if has_bands else "first"}
            return {key: item for key, item in value.items() if key != "division"} | {"facts": facts}
        return {key: _data_infos(item) for key, item in value.items()}
    return value
