"""Runs the examples in README.md and docs/, and checks what comes of them, and their links.

Each page starts in an empty directory, and its fenced blocks are taken in order:

- A block whose first line is a comment with only a file name, such as `# spirals.py`, is written to that file.
- In a `bash` block, each `expkit ...` command is run and must exit with 0. One that ends in `&` runs beside those after
  it, to the end of the block. Commands that install, or that start other programs (`SKIPPED`), are left out. Any other,
  such as `cp` or `rm`, runs in bash. So `python run.py` fails, as it does for a reader who has no checkout.
- A `python` block is executed in a process of its own, after the page's earlier `python` blocks.
- A `text` block that directly follows a `bash` block is its sample output. Each line but `...` must have been printed.
- Other blocks, such as gin fragments, are not run.

The page's function in tests/doc_outcomes.py then checks the files and the numbers that the page promises.

A page fails if it has no example and is not listed in `WITHOUT_EXAMPLES`, or has one in a form that would be missed.

A config that is or includes a shipped one is made small by its row in tests/shrunk.py, in commands and in `expkit.run`.
The row's bindings come first, so the example's own win. A command that only trains a shipped config as it is finds a
copy of the suite's shared run in its directory, since tests/test_shipped_configs.py has started that from nothing.

An HTML comment on the line before a block changes this:

    <!-- fails: TEXT -->        Its commands must exit with 2, and print TEXT.
    <!-- not run: REASON -->    It is left out.
"""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import expkit
from expkit import registry
from tests import doc_outcomes, shrunk
from tools import api_page, reference

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/*.md"))]
GENERATED = {f"docs/{name}.md" for name in ("api", "components", "hooks", "settings")}
WITHOUT_EXAMPLES = GENERATED | {
    f"docs/{name}.md" for name in ("architecture", "measurements", "report", "run-directory", "simclr-flags")
}
LANGUAGES = ("bash", "python", "gin", "text", "mermaid")
SKIPPED = re.compile(r"(\S*/)?(make|pip|git|tensorboard|source|\.|python3? -m (venv|pip))\s|\.ci/run")
EXPKIT = re.compile(r"(\S*/)?expkit\s")
BLOCK = re.compile(r"^(?:<!-- ([^\n]*?) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

PYTHON = """
from tests import shrunk
shrunk.apply_to_run()
exec(compile({code!r}, {page!r}, "exec"), {{"__name__": "__main__"}})
import os, sys
sys.stdout.flush()
os._exit(0)
"""
MODULE = "import runpy, sys; sys.argv = {arguments!r}; runpy.run_module(sys.argv[0], run_name='__main__')"

# What a command needs back of its full size, to print what its page shows.
AS_PRINTED = {
    "expkit --gin_file=screening.gin --run_dir=runs/screening": [
        "TABLE='tumours.csv'",
        "TARGET='finding'",
        "Experiment.eval_steps=None",
        "Experiment.eval_batch_size=100",
    ],
    "expkit --gin_file=overlap.gin --run_dir=runs/overlap": [
        "Experiment.eval_steps=None",
        "Experiment.eval_batch_size=100",
    ],
    "expkit --gin_file=simclr.gin --mode=check": [
        "Experiment.batch_size=8",
        "model.convnet.widths=[4, 4, 4]",
        "model.convnet.strides=[1, 2, 2]",
    ],
}


@dataclasses.dataclass
class Block:
    language: str
    text: str
    failure: str | None
    follows_directly: bool = False  # No prose stands between it and the block before.

    @property
    def file(self):
        named = re.match(r"# ([\w./-]+\.\w+)\n", self.text)
        return named and Path(named[1])

    @property
    def is_run(self):
        return self.language == "python" or (self.language == "bash" and bool(self.commands))

    @property
    def commands(self):
        lines = (line.strip() for line in self.text.replace("\\\n", " ").splitlines())
        return [line for line in lines if line and not line.startswith("#") and not SKIPPED.match(line)]


def blocks(page):
    for found in BLOCK.finditer((ROOT / page).read_text("utf-8")):
        comment, language, text = found.groups("")
        note, _, detail = comment.partition(": ")
        assert not comment or (note in ("fails", "not run") and detail), f"{page}: unknown comment {comment!r}"
        if note != "not run":
            yield Block(language, text, detail or None, found.string[: found.start()].rstrip().endswith("```"))


def run_commands(page, block, start):
    """Returns what the commands have printed."""
    beside, ended = [], []
    for command in block.commands:
        words = shlex.split(command, comments=True)
        if command.startswith("python -m expkit."):
            ended.append(run_python(MODULE.format(arguments=words[2:]), page, start))
        elif not EXPKIT.match(command):
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            subprocess.run(["bash", "-ec", command], check=True, timeout=240, env={**os.environ, "PATH": path})
        elif words[-1] == "&":
            beside.append(start_expkit(words[1:-1], AS_PRINTED.get(command, ()), start))
        else:
            ended.append(start_expkit(words[1:], AS_PRINTED.get(command, ()), start).wait(2 if block.failure else 0))
            assert (block.failure or "") in ended[-1].stderr
    return "".join(process.stderr + process.stdout for process in [*ended, *(own.wait(0) for own in beside)])


def start_expkit(arguments, full_size, start):
    flags = dict(argument.removeprefix("--").partition("=")[::2] for argument in arguments)
    files = [argument.partition("=")[2] for argument in arguments if argument.startswith("--gin_file=")]
    is_as_shipped = (
        len(files) == 1 and files[0] in shrunk.ONE_PER_METHOD and flags.keys() <= {"gin_file", "mode", "run_dir"}
    )
    if is_as_shipped and flags.get("mode", "train").startswith("train"):
        shared = shrunk.finished(files[0])
        if not (folder := Path(flags.get("run_dir", f"runs/{shared.run.name}"))).exists():
            shared.copy(folder)
    small = [*shrunk.bindings_for(files), *full_size]
    return start(*(f"--gin_bindings={binding}" for binding in small), *arguments)


def run_python(code, page, start):
    return start(setup=PYTHON.format(code=code, page=page)).wait(0)


def plain_lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def missed_examples(text):
    """Returns what looks like an example and would not be run, without a comment that says why."""
    missed = re.findall(
        r"^[ \t>]*(?:```|~~~).*|^(?: {4,}|\t)(?:\$ )?(?:expkit --|python ).*", BLOCK.sub("", text), re.MULTILINE
    )
    for comment, language, code in BLOCK.findall(text):
        block = Block(language, code, None)
        if language not in LANGUAGES or "```" in code:
            missed.append(f"```{language}")
        elif language not in ("bash", "python") and not (block.file or comment):
            missed += re.findall(r"^(?:\$ )?(?:expkit --|python |import expkit|from expkit).*", code, re.MULTILINE)
    return missed


@pytest.mark.parametrize("page", PAGES)
def test_every_example_is_found(page):
    assert missed_examples((ROOT / page).read_text("utf-8")) == []
    runs = [block for block in blocks(page) if not block.file and block.is_run]
    assert bool(runs) == (page not in WITHOUT_EXAMPLES)


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nexpkit --mode=list\n```\n",
        "```py\nprint()\n```\n",
        "```bash title\nexpkit --mode=list\n```\n",
        "- Then:\n  ```bash\n  expkit --mode=list\n  ```\n",
        "~~~bash\nexpkit --mode=list\n~~~\n",
        "```bash\nexpkit --mode=list\n",
        "```text\n$ expkit --mode=list\n```\n",
        "Run:\n\n    expkit --mode=list\n",
    ],
)
def test_an_example_in_another_form_is_noticed(text):
    assert missed_examples(text)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page not in WITHOUT_EXAMPLES])
def test_the_examples_work(page, start):
    code, printed, before = "", [], None
    for block in blocks(page):
        if block.file:
            block.file.parent.mkdir(parents=True, exist_ok=True)
            block.file.write_text(block.text, "utf-8")
        elif block.language == "bash":
            printed.append(run_commands(page, block, start))
        elif block.language == "python":
            code += block.text
            printed.append(run_python(code, page, start).stdout)
        elif block.language == "text" and before and before.language == "bash" and block.follows_directly:
            assert set(plain_lines(block.text)) - {"..."} <= set(plain_lines(printed[-1])), printed[-1]
        before = block
    doc_outcomes.of(page)(printed)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_relative_links_lead_somewhere(page):
    path = ROOT / page
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", BLOCK.sub("", path.read_text("utf-8"))):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_architecture_page_names_every_part_of_the_tree_and_no_other():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    named = set(re.findall(r"^\| `[^|]*\|", text, re.MULTILINE))
    parts = {name for row in named for name in re.findall(r"`expkit/(\w+(?:\.py|/))`", row)}
    present = {path.name for path in ROOT.glob("expkit/*.py")} - {"__init__.py"}
    present |= {f"{path.parent.name}/" for path in ROOT.glob("expkit/*/__init__.py") if not path.parent.is_symlink()}
    assert parts == present
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert [*ROOT.glob(name), *ROOT.glob(f"expkit/**/{name}")], name


@pytest.mark.parametrize("page", PAGES)
def test_every_path_that_a_page_names_exists(page):
    text = (ROOT / page).read_text("utf-8")
    for path in re.findall(r"(?<![\w/])(?:tests|benchmarks|tools)/[\w/]+\.(?:py|sh)", text):
        assert (ROOT / path).exists(), path


def test_the_written_manual_stays_short():
    assert sum(len((ROOT / page).read_text("utf-8").split()) for page in set(PAGES) - GENERATED) <= 33_000


def test_the_generated_pages_are_current():
    for name, text in reference.pages().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "Run `make reference`."


def test_every_setting_and_top_level_name_is_described():
    assert not re.findall(r"^.*\|  \|$", (ROOT / "docs/settings.md").read_text("utf-8"), re.MULTILINE)
    for name in set(expkit.__all__) - api_page.ELSEWHERE:
        assert f"### `expkit.{name}`" in (ROOT / "docs/api.md").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES)
def test_every_binding_that_the_prose_names_exists(page):
    prose = BLOCK.sub("", (ROOT / page).read_text("utf-8"))
    components = registry.components()
    for selector, name in re.findall(rf"[`/]@?((?:(?:{'|'.join(registry.KINDS)})\.\w+|Experiment))\.(\w+)", prose):
        assert name in components[selector].parameters, f"{selector}.{name}"


def test_a_fit_script_changes_in_as_few_lines_as_its_page_says():
    files = {block.file.name: block.text.splitlines()[1:] for block in blocks("docs/keras.md") if block.file}
    added = [line for line in [*files["after.py"], *files["after.gin"]] if line and line not in files["before.py"]]
    assert len(added) < 20
    assert f"changes {len(added)} lines" in (ROOT / "docs/keras.md").read_text("utf-8")
