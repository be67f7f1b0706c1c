"""How a sweep or study was last started, so that it can be packed after its gin files have been edited."""

import dataclasses

from expkit import redaction
from expkit.runs.directory import RunDirectory
from expkit.storage import atomic


@dataclasses.dataclass(frozen=True)
class Launch:
    """A command's working directory and flags, and the text of each gin file that it has read, by its path."""

    directory: str
    gin_files: list[str]
    bindings: list[str]
    texts: dict[str, str]

    @classmethod
    def read(cls, folder: RunDirectory) -> "Launch":
        return cls(**atomic.read_json(folder.launch))

    def write(self, folder: RunDirectory) -> None:
        texts = {path: redaction.redact(text) for path, text in self.texts.items()}
        hidden = dataclasses.replace(self, bindings=list(map(redaction.redact, self.bindings)), texts=texts)
        atomic.write_json(folder.launch, dataclasses.asdict(hidden))
