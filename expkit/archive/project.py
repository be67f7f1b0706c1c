"""The part of an archive from which its runs can be made again: gin files, code and the list of data files."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from expkit.archive import portable
from expkit.archive.places import Places
from expkit.config import reads, secrets, settings, syntax
from expkit.config.code import File
from expkit.config.settings import Settings
from expkit.config.types import absolute
from expkit.errors import UsageError
from expkit.runs import files, origin, stored_code
from expkit.runs.directory import RunDirectory
from expkit.runs.launch import Launch
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.storage import file_index
from expkit.studies.files import ADDRESSED

_SCRIPTS = (".sh", ".bash", ".py", ".R", ".r", ".jl", ".m", ".pl", ".js", ".lua")


@dataclasses.dataclass(frozen=True)
class Project:
    """Every path here is relative to the project's folder in the archive.

    Attributes:
        members: The gin files, modules and scripts.
        python_path: The folders from which the modules are imported.
        data: The files and folders that the runs read, with where each is now.
    """

    places: Places
    gin_files: list[str]
    bindings: list[str]
    members: Mapping[str, bytes]
    python_path: list[str]
    data: Mapping[str, Path]

    @classmethod
    def of(cls, folder: RunDirectory, runs: Sequence[RunDirectory], former_folders: Sequence[Path]) -> "Project":
        """`former_folders` are where a study was when its stages took their parents' paths."""
        launch, inputs = _launch(folder), {run: Results(run).all_inputs() for run in runs}
        root, folders = Path(launch.directory), [folder.path, *former_folders]
        code = _code(inputs)
        read = {path: own for run in runs for path, own in _read(run, inputs[run], code, root, folders)}
        texts = {Path(path): text for path, text in launch.texts.items()}
        own_texts = [path for path in texts if not path.is_relative_to(syntax.SHIPPED)]
        roots = {file.path.parents[len(file.relative_path.parts) - 1] for file in code.values()}
        earlier = (Path(Record.read(run).attempts[-1]["directory"]) for run in runs)
        used = [*read, *(own.parent for own in own_texts), *roots]
        private = (text for own in inputs.values() for text in portable.addresses(own))
        places = Places([root, *sorted(set(earlier))], folders, used, private)

        def gin(text: str, at: Path) -> str:
            return places.in_gin(portable.without_site(text), at)

        members = {places.relative(path): gin(texts[path], path.parent) for path in own_texts}
        shipped = {str(path.relative_to(syntax.SHIPPED)): gin(texts[path], root) for path in texts.keys() - own_texts}
        # A user's file may have the name of a shipped one, and include it. Those then come from the verifier's expkit.
        members |= {} if shipped.keys() & members.keys() else shipped
        scripts = {path: path.read_bytes() for path, is_script in read.items() if is_script}
        sources = {
            places.relative(path): own for path, own in ({f.path: f.content for f in code.values()} | scripts).items()
        }
        for name, content in sources.items():
            _require_portable(name, content, places)
        named = [syntax.find(name, None) if Path(name).is_absolute() else Path(name) for name in launch.gin_files]
        return cls(
            places,
            [_gin_file(path, texts, places) for path in named],
            [own for text in launch.bindings if (own := _binding(text, places))],
            {
                name: (text or "# Only settings of the author's site.\n").encode(errors="surrogateescape")
                for name, text in members.items()
            }
            | sources,
            sorted(places.relative(path) for path in roots),
            {places.relative(path): path for path in sorted(read.keys() - scripts.keys())},
        )


def data_files(top: Path) -> dict[str, Path]:
    """Returns the files that a path names, by what follows it in their paths. Hidden files and runs are no data."""
    found = {"": top} if top.is_file() else {}
    for parent, below, names in os.walk(top, followlinks=True):
        below[:] = [
            name for name in below if files.is_authored(name) and not RunDirectory(Path(parent, name)).internal.exists()
        ]
        paths = (Path(parent, name) for name in names if files.is_authored(name))
        found |= {f"/{path.relative_to(top).as_posix()}": path for path in paths if path.is_file()}
    return dict(sorted(found.items()))


def hashes(top: Path) -> dict[str, str]:
    """Returns the SHA-256 of each of its `data_files`."""
    found = data_files(top)
    root = top.parent if top.is_file() else top
    return dict(
        zip(found, file_index.sha256(root, [str(own.relative_to(root)) for own in found.values()]), strict=True)
    )


def _launch(folder: RunDirectory) -> Launch:
    if folder.exists():
        directory = Record.read(folder).attempts[-1]["directory"]
        text = folder.operative_config.read_text("utf-8")
        text = re.sub(rf"\s*{syntax.FOUND_IN}.*|^{syntax.CODE_COPY}.*\n", "", text)
        return Launch(directory, ["config.gin"], [], {f"{directory}/config.gin": text})
    if not folder.launch.exists():
        raise UsageError(
            f"{folder} has no record of its gin files. Run its command once more, with --gin_file. That trains nothing."
        )
    return Launch.read(folder)


def _gin_file(path: Path, texts: Mapping[Path, str], places: Places) -> str:
    found = next(
        (own for own in (absolute(places.root / path.expanduser()).resolve(), syntax.SHIPPED / path) if own in texts),
        None,
    )
    if found and found.is_relative_to(syntax.SHIPPED):
        return str(found.relative_to(syntax.SHIPPED))
    return places.relative(found) if found else str(path)


def _binding(text: str, places: Places) -> str:
    stage, own = found.groups() if (found := ADDRESSED.fullmatch(text)) else ("", text)
    own = places.in_gin(portable.without_site(own), places.root).strip()
    return f"{stage}:{own}" if stage and own else own


def _code(inputs: Mapping[RunDirectory, Settings]) -> dict[Path, File]:
    """Runs may hold versions of a module that differ where they do not reach. The newest serves them all."""
    by_age = sorted(inputs, key=lambda run: (Record.read(run).attempts[-1]["started"], run.path))
    found: dict[Path, File] = {}
    for run in by_age:
        modules = stored_code.of(run, inputs[run])
        named = (key.rpartition(" ")[2] for key, entry in inputs[run].items() if "whole" in entry)
        used = " ".join(entry["value"] for entry in inputs[run].values())
        live = (key.rpartition(" ")[2] for key in inputs[run] if origin.is_code(key) and "." in key)
        if lacking := [name for name in named if name not in modules] + [own for own in live if f"@{own}" in used]:
            raise UsageError(
                f"{run} has no copy of the code of {lacking[0]}, so nobody could run it again. If a script or notebook "
                "defines that, move it to a module that the gin file imports."
            )
        found |= {file.path: file for file in modules.values()}
    return found


def _read(
    run: RunDirectory, inputs: Settings, code: Mapping[Path, File], root: Path, folders: Sequence[Path]
) -> Iterator[tuple[Path, bool]]:
    """Yields each path that a run has read outside `folders`, and whether it is a script."""
    modules = {file.name: file.path.parent for file in code.values()}
    for key, entry in inputs.items():
        place = entry.get("place")
        is_input = entry.get("is_path") and (entry["role"] != "operating" or origin.is_dataset_setting(key))
        paths = [Path(text) for text in settings.paths_in(entry["value"])] if is_input and not entry["default"] else []
        if place and "setting" in place:
            named = settings.paths_in(inputs[place["setting"]]["value"]) if place["setting"] in inputs else []
            paths = [absolute(Path(own, place["path"])) for own in named[place["index"] :][:1]]
        elif place and place["part"] != reads.NAMES:
            paths = [absolute(modules.get(place.get("module", ""), root) / place["path"])]
        for path in (path for path in paths if not any(map(path.is_relative_to, folders))):
            if origin.is_parent(entry) or RunDirectory.around(path):
                raise UsageError(f"{run} builds on the run {path}. Pack a study that has both as stages.")
            is_known = place and place["part"] == reads.CONTENT and entry["value"] != origin.NOT_COMPARED
            if is_known and path.exists() and files.digest_of(path) not in origin.versions(inputs, key):
                raise UsageError(f"{path} has changed since {run} read it. Run the command again, and then pack.")
            while glob.has_magic(path.name) and not path.exists():
                path = path.parent
            if not root.is_relative_to(path) and (is_known or not place):
                yield path, bool(place and "setting" not in place and path.is_file() and _is_script(path))


def _is_script(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix in _SCRIPTS or file.read(2) == b"#!"


def _require_portable(name: str, content: bytes, places: Places) -> None:
    secrets.require_none_in(name, content)
    for number, text in enumerate(content.decode(errors="replace").splitlines(), 1):
        if places.hide(text) != text and not text.startswith("#!"):
            raise UsageError(
                f"{name}:{number} has a path of this machine, where nobody else would find the file. Make it relative, "
                "or bind it in gin."
            )
