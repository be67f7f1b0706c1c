"""MkDocs hooks that add the pages and files from outside docs/ to the site, so that each link works in both places."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files, config):
    for source, name in PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / source)))
    for example in ROOT.glob("examples/*.py"):
        files.append(File.generated(config, f"examples/{example.name}", abs_src_path=str(example)))
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\((?:docs/|\.\./)?([\w./-]+)", lambda link: f"]({PAGES.get(link[1], link[1])}", markdown)
