"""Converts an export for other runtimes. Each format imports its libraries only when it is asked for."""

from expkit.export.formats.format import Format
from expkit.export.formats.litert import LiteRt, LiteRtInt8
from expkit.export.formats.onnx import Onnx

FORMATS: dict[str, type[Format]] = {"onnx": Onnx, "litert": LiteRt, "litert_int8": LiteRtInt8}
