"""README.md, the page with which an archive introduces itself."""

from collections.abc import Sequence

from expkit.archive.accounts import Account
from expkit.archive.manifest import Manifest
from expkit.report.paper import typeset
from expkit.runtime import console
from expkit.version import __version__

_HEADER = ("Cell", "Score", "Mean", "Seeds", "Hardware", "Compute", "Tuning budget", "Test set scored")
_MOST_DATA = 20


def text(manifest: Manifest, accounts: Sequence[Account]) -> str:
    has_data, has_weights = (own in manifest.included for own in ("data", "weights"))
    lines = [
        f"# {typeset.markdown_text(manifest.name)}",
        "",
        "This archive was written by expkit. `table.md` and `report.html` have its results, and `project/` its gin",
        "files and code. `expkit.json` has every score, every input and the hash of every data file.",
        "",
        "## How to verify it",
        "",
        "**Verifying runs the code in this archive, with your rights.** Read `project/` first, or use a container.",
        "",
        f"Install expkit {__version__} from its wheel or repository, and the packages in `requirements.txt`. Then run,",
        "with the name of this file as the input:",
        "",
        "```bash",
        "expkit --mode=verify --input=paper.zip --run_dir=verified",
        "```",
        "",
        "It trains everything again, and exits with 0 only if each cell below is identical or within the spread of its",
        "seeds. It can be interrupted, and the same command goes on.",
        *(["Add `--quick` to evaluate the weights in the archive instead of training."] if has_weights else []),
    ]
    if manifest.data:
        where = "The data is in the archive:" if has_data else "Run it in a folder that has the data at these paths:"
        listed = [f"- {typeset.markdown_text(path)}: {len(own):,} file(s)" for path, own in manifest.data.items()]
        lines += [
            "",
            where,
            "",
            *listed[:_MOST_DATA],
            *(["- and more; see `expkit.json`"] if listed[_MOST_DATA:] else []),
        ]
    rows = [
        (cell.label or manifest.name, cell.metric, console.number(cell.mean), *account)
        for cell, account in zip(manifest.cells, accounts, strict=True)
    ]
    lines += [
        "",
        "## What lies behind each cell",
        "",
        "Compute, the tuning budget and the scorings in all cover the cell's stage and the stages that it builds on,",
        "with every run that they have had in this directory. Work that was done elsewhere or deleted is not counted.",
        "",
        f"| {' | '.join(_HEADER)} |",
        "|---" * len(_HEADER) + "|",
        *(f"| {' | '.join(map(typeset.markdown_text, row))} |" for row in rows),
    ]
    return "\n".join(lines) + "\n"
