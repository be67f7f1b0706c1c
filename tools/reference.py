"""Writes the manual's reference pages from the code: python -m tools.reference"""

import inspect
import re
from pathlib import Path

from expkit import protocols, registry
from expkit.commands import cli, listing
from expkit.commands.request import MODES
from expkit.config import report_settings
from expkit.jobs import root
from expkit.runtime import startup
from expkit.studies import files
from expkit.task import ServingDefaults, Task
from tools import api_page

DOCS = Path(__file__).parents[1] / "docs"

_MARKS = (
    "A setting marked *evaluation* or *operating* [does not make a new run](configs.md#kinds-of-setting). "
    "`make reference` writes this page from the code."
)
_COMPONENTS = f"""# Components

This page has everything that a gin file can select with `@kind.name`, and each parameter that it can bind.
`--mode=list` prints a shorter form that includes your own components. {_MARKS}"""
_SETTINGS = f"""# Flags and settings

This page has the command line, and the settings that belong to no [component](components.md). {_MARKS}"""
_HOOKS = """# A task's hooks

[Your own task](own-task.md) needs `build`, and `loss` or `declare_updates`. It takes part in anything else by defining
the hook, whose link leads to its whole contract. `make reference` writes this page from the code."""


def pages():
    """Returns the text of each page by its file's name."""
    startup.import_components()
    return {"settings.md": _settings(), "components.md": _components(), "hooks.md": _hooks(), "api.md": api_page.page()}


def _settings():
    flags = cli._define_flags()
    flag_rows = [
        (
            f"`--{name}`",
            f"`{flag.default}`" if flag.default else "",
            re.sub(r";\n.*", ". It can be repeated.", flag.help),
        )
        for name, flag in ((name, flags[name]) for name in flags if len(name) > 1)
    ]
    known = registry.components()
    roots = [known["Experiment"], known["sweep"], files._COMPONENT, root.COMPONENT, report_settings._COMPONENT]
    roots += [known["slurm"], known["dask"], known["local_workers"]]
    return _joined(
        _SETTINGS,
        "## Flags",
        _table(["Flag", "Default", "Meaning"], flag_rows),
        "## Modes",
        _table(["`--mode`", "What it does"], [(f"`{mode}`", meaning) for mode, meaning in MODES.items()]),
        *map(_section, roots),
    )


def _components():
    index, sections = [], []
    for kind in registry.KINDS:
        if shipped := [own for own in listing.of_kind(kind) if own.module.startswith("expkit.")]:
            names = (own.selector.removeprefix(f"{kind}.") for own in shipped)
            index.append((f"`{kind}`", ", ".join(f"[{name}](#{kind}{name})" for name in names)))
            sections += map(_section, shipped)
    return _joined(_COMPONENTS, _table(["Kind", "Names"], index), *sections)


def _hooks():
    optional = [
        own for own in vars(protocols).values() if inspect.isclass(own) and own.__module__ == protocols.__name__
    ]
    rows = []
    for owner in (Task, ServingDefaults, *optional):
        for name, hook in vars(owner).items():
            if inspect.isfunction(hook) and not name.startswith("_"):
                call = f"{name}({', '.join(list(inspect.signature(hook).parameters)[1:])})"
                link = f"api.md#{owner.__name__.lower()}{name}{'-required' * hasattr(hook, '__isabstractmethod__')}"
                rows.append((f"[`{call}`]({link})", " ".join(inspect.getdoc(hook).partition("\n\n")[0].split())))
    return _joined(_HOOKS, _table(["Hook", "What it does"], rows))


def _section(component):
    prose, *entries = re.split(r"\n\n(?:Args|Attributes):\n", inspect.getdoc(component.target) or "")
    described = re.findall(r"^    (\w+): (.*(?:\n     .*)*)", "".join(entries), re.MULTILINE)
    meanings = {name: " ".join(meaning.split()) for name, meaning in described}
    rows = []
    for name, default, values, role in listing.parameters(component):
        values = re.sub(r"a reference, (@\w+)\.<name>", r"`\1`", values) + (f"; *{role}*" if role else "")
        rows.append((f"`{name}`", f"`{default}`" if default else "required", values, meanings.get(name, "")))
    table = [_table(["Parameter", "Default", "Values", "Meaning"], rows)] if rows else []
    return "\n\n".join([f"## `{component.selector}`", prose, *table])


def _table(headings, rows):
    lines = ["| " + " | ".join(map(_cell, row)) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def _cell(text):
    """Keeps a bar from ending the cell, and a placeholder such as <name> outside code from being read as HTML."""
    return re.sub(r"(`[^`]*`)|<", lambda found: found[1] or "&lt;", text).replace("|", r"\|")


def _joined(*parts):
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    for name, text in pages().items():
        (DOCS / name).write_text(text, "utf-8")
