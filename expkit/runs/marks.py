"""marks.json: the tags and notes that a person has given a run."""

import dataclasses
import re

from expkit.errors import UsageError
from expkit.runs.directory import RunDirectory
from expkit.storage import atomic

_LONGEST_NOTE = 10_000


@dataclasses.dataclass(frozen=True)
class Marks:
    tags: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def read(cls, run: RunDirectory) -> "Marks":
        stored = atomic.read_json(run.marks) if run.marks.exists() else {}
        lists = [stored.get(name, []) for name in ("tags", "notes")] if isinstance(stored, dict) else [None]
        if not all(isinstance(own, list) and all(isinstance(text, str) for text in own) for own in lists):
            raise UsageError(f'{run.marks} must look like {{"tags": ["baseline"], "notes": ["Some text."]}}.')
        return cls(*(tuple(own or ()) for own in lists))

    def __bool__(self) -> bool:
        return bool(self.tags or self.notes)

    def __str__(self) -> str:
        """One line, without the characters that would steer a terminal."""
        parts = [*(f"#{tag}" for tag in self.tags), *(f"Note: {note}" for note in self.notes)]
        return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", " ".join(parts))

    def check(self) -> None:
        if odd := [tag for tag in self.tags if not re.fullmatch(r"\w[\w.+-]{0,63}", tag)]:
            raise UsageError(f"--tag={odd[0]!r} must be one word of up to 64 letters, digits and _.+- . Use --note.")
        if any(not note.strip() or len(note) > _LONGEST_NOTE for note in self.notes):
            raise UsageError(f"--note must have some text, and {_LONGEST_NOTE:,} characters at most.")


def change(run: RunDirectory, given: Marks, removes: bool) -> Marks:
    """Adds marks to a run or removes them, and returns those that it then has. A trainer may be running."""
    with run.lock("marks"):
        old = Marks.read(run)
        pairs = (old.tags, given.tags), (old.notes, given.notes)
        new = Marks(
            *(
                tuple(text for text in own if text not in other) if removes else tuple(dict.fromkeys(own + other))
                for own, other in pairs
            )
        )
        if new:
            atomic.write_json(run.marks, dataclasses.asdict(new))
        else:
            run.marks.unlink(missing_ok=True)
    return new
