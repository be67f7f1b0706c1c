"""What two ways of writing one heading, class or category have in common."""

import re
import unicodedata

from expkit.data.file_names import composed


def spelling(value: str) -> str:
    """Returns what two ways of typing one category share: not their case, spacing, letter width or final period."""
    return " ".join(unicodedata.normalize("NFKC", value).casefold().split()).removesuffix(".")


def plain(heading: str) -> str:
    """Returns what is compared of a heading: not its case, nor what separates its words."""
    return re.sub(r"[\s_.-]", "", composed(heading).casefold())
