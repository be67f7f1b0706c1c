"""Takes the author's site out of gin text, since a verifier must reach neither their queue nor their servers."""

import re
from typing import Any

from expkit.config import syntax
from expkit.config.settings import Settings
from expkit.config.statements import Binding, Reference, render

_OF_THE_SITE = re.compile(r"slurm|dask|(action\.)?(mlflow|wandb)")


def without_site(text: str) -> str:
    """Returns gin text without launchers for other machines, mirrors and trackers. Comments stay."""
    return syntax.rewritten(text, _statement)


def addresses(inputs: Settings) -> list[str]:
    """Returns the paths and URLs in the settings that `without_site` takes out."""
    values = (
        own["value"] for key, own in inputs.items() if _is_of_the_site(*key.rpartition("/")[2].rpartition(".")[::2])
    )
    return [text for value in values for text in re.findall(r"'([^']*/[^']+)'", value)]


def _is_of_the_site(selector: str, name: str) -> bool:
    return bool(_OF_THE_SITE.fullmatch(selector)) or (selector in ("Experiment", "Job") and name == "mirror")


def _statement(binding: Binding) -> str | None:
    key = binding.key
    if _is_of_the_site(key.selector, key.name):
        return ""
    kept = _without_trackers(binding.value)
    return None if kept == binding.value else f"{key} = {render(kept)}"


def _without_trackers(value: Any) -> Any:
    if type(value) not in (list, tuple):
        return value
    return type(value)(
        own for own in value if not (isinstance(own, Reference) and _OF_THE_SITE.fullmatch(own.selector))
    )
