"""Carries error messages about the data out of TensorFlow's graphs, which raise only TensorFlow's own errors."""

import codecs
import contextlib
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from expkit.data.source import Features, Source
from expkit.errors import ExpkitError, UsageError
from expkit.runtime import native_log, process_state

ENDS_EARLY = "holds fewer records"

_OPEN, _CLOSE = "<bad data>", "</bad data>"
_COMPLAINT = re.compile(f"{_OPEN}(.*?){_CLOSE}", re.DOTALL)
# One of TensorFlow's log messages that holds a complaint, with the graph's nodes and the source lines below it.
_TRACE = re.compile(rf"^[WE]\d{{4}} .*{_OPEN}(?s:.*?){_CLOSE}.*\n(?:(?:\s.*|===.*|\S+:\d+|)\n)*", re.MULTILINE)
_DECODING = re.compile(r"Decode(Image|Jpeg|Png|Raw)|Parse(Single)?Example|EnsureShape")


def require(condition: tf.Tensor, message: tf.Tensor | str) -> None:
    """Fails the `tf.data` function that calls it unless `condition` holds; `reading` then raises `message`."""
    _assertion(condition, message)


def _assertion(condition: tf.Tensor, message: tf.Tensor | str) -> tf.Operation | None:
    return tf.raw_ops.Assert(condition=condition, data=[tf.strings.join([_OPEN, message, _CLOSE])])


def read_in_python(
    read: Callable[..., Mapping[str, np.ndarray]], arguments: Sequence[tf.Tensor], specs: Mapping[str, tf.TensorSpec]
) -> Features:
    """Calls `read` with arrays from a `tf.data` function. It returns `specs`, or raises one of expkit's errors."""

    def read_or_complain(*arrays: np.ndarray) -> list[object]:
        # An error is returned and not raised, because TensorFlow would log its stack trace.
        try:
            example = read(*arrays)
            return [b"", *(example[name] for name in specs)]
        except ExpkitError as error:
            _trace.expect()
            complaint = str(error).encode(errors="backslashreplace")
            return [complaint, *(np.zeros([0], spec.dtype.as_numpy_dtype) for spec in specs.values())]

    dtypes = [tf.string, *(spec.dtype for spec in specs.values())]
    fault, *values = tf.numpy_function(read_or_complain, list(arguments), dtypes, stateful=False)
    fault = tf.reshape(fault, [])
    with tf.control_dependencies([_assertion(tf.equal(fault, ""), fault)]):
        values = [tf.identity(value) for value in values]
    for value, spec in zip(values, specs.values(), strict=True):
        value.set_shape(spec.shape)
    return dict(zip(specs, values, strict=True))


class _TraceFilter:
    """Drops the trace that TensorFlow logs when a complaint fails its graph, and passes on everything else.

    Readers work a few batches ahead, so the graph can fail in a later `reading` block than the complaint's.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._expected = self._holding = False
        self._block: contextlib.ExitStack | None = None

    def expect(self) -> None:
        with self._lock:
            self._expected = True
            self._hold()

    def forget(self) -> None:
        self._expected = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if self._block:  # An enclosing block is already watching.
            yield
            return
        with contextlib.ExitStack() as block:
            with self._lock:
                self._block = block
                self._hold()
            try:
                yield
            except BaseException:
                self.forget()
                raise
            finally:
                with self._lock:
                    self._block, self._holding = None, False
                    if self._expected:  # The run may end before it needs the damaged example.
                        process_state.on_exit(self.forget)

    def _hold(self) -> None:
        if self._expected and self._block and not self._holding:
            self._block.enter_context(native_log.held(lambda text: sys.stderr.write(_TRACE.sub("", text))))
            self._holding = True


_trace = _TraceFilter()


@contextlib.contextmanager
def reading(*sources: Source) -> Iterator[None]:
    """Wraps code that draws batches from `sources`, and raises faults of the data as `UsageError`.

    TensorFlow does not say which file held a damaged record, so the sources are then searched for it. Errors that are
    not about the data pass unchanged.
    """
    try:
        with _trace.watching():
            yield
    except tf.errors.OpError as error:
        if complaint := _COMPLAINT.search(error.message):
            # A damaged file also ends early, and another replica may report that before the damage is reported.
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
