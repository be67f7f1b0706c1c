"""Carries complaints about the data out of TensorFlow's graphs, which know only their own errors."""

import codecs
import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from expkit.data.source import Source
from expkit.errors import UsageError

ENDS_EARLY = "holds fewer records"

_OPEN, _CLOSE = "<bad data>", "</bad data>"
_COMPLAINT = re.compile(f"{_OPEN}(.*?){_CLOSE}", re.DOTALL)
_DECODING = re.compile(r"Decode(Image|Jpeg|Png|Raw)|Parse(Single)?Example|EnsureShape")


def require(condition: tf.Tensor, message: tf.Tensor | str) -> None:
    """Fails the `tf.data` function that calls it unless `condition` holds; `reading` then raises `message`."""
    tf.raw_ops.Assert(condition=condition, data=[tf.strings.join([_OPEN, message, _CLOSE])])


@contextlib.contextmanager
def reading(*sources: Source) -> Iterator[None]:
    """Wraps code that draws batches from `sources`, and raises faults of the data as `UsageError`.

    TensorFlow does not say which file held a damaged record, so the sources are then searched for it. Errors that are
    not about the data pass unchanged.
    """
    try:
        yield
    except tf.errors.OpError as error:
        if complaint := _COMPLAINT.search(error.message):
            # A damaged file also ends early, and of two replicas the one that is told so may speak first.
            damages = (source.find_damage() for source in sources if ENDS_EARLY in complaint[1])
            damage = next((found for found in damages if found and ENDS_EARLY not in found), None)
            raise UsageError(damage or _unescape(complaint[1])) from None
        unreadable = isinstance(
            error, tf.errors.DataLossError | tf.errors.NotFoundError | tf.errors.PermissionDeniedError
        )
        if "IteratorGetNext" in error.message and (unreadable or _DECODING.search(error.message)):
            for source in sources:
                if damage := source.find_damage():
                    raise UsageError(damage) from None
        raise


def cause(error: tf.errors.OpError) -> str:
    """Returns what went wrong, without TensorFlow's account of the graph."""
    if complaint := _COMPLAINT.search(error.message):
        return _unescape(complaint[1])
    message = re.sub(r"\{\{.*?\}\}|\[\[.*?\]\]|\[Op:.*|Error in user-defined function.*?: (?=\S)", "", error.message)
    return " ".join(message.split())


def _unescape(text: str) -> str:
    """Undoes the C escapes with which TensorFlow prints a string tensor."""
    return codecs.decode(text.encode(), "unicode_escape").encode("latin-1").decode(errors="replace")
