"""`--mode=pack`."""

import rich.filesize

from expkit.archive import packing
from expkit.commands.request import Request
from expkit.runs.results import Result
from expkit.runtime import console


def pack(request: Request) -> Result:
    """Returns the numbers of `runs` and `cells`, and the archive's `bytes`."""
    assert request.run and request.output
    stated = packing.pack(request.run, request.output, set(request.include))
    size, files = request.output.stat().st_size, sum(map(len, stated.data.values()))
    data = "the" if "data" in stated.included else "the hashes of"
    console.show(
        f"Wrote {request.output.absolute()} ({rich.filesize.decimal(size)}), with {len(stated.runs)} run(s), "
        f"{len(stated.cells)} cell(s) and {data} {files:,} data file(s). Its README.md says how to verify it."
    )
    return {"runs": len(stated.runs), "cells": len(stated.cells), "bytes": size}
