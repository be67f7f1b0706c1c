"""A request with a copy of its config, to be carried out later or in another process."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import io
import json
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

import expkit
from expkit.config.spec import Spec
from expkit.runs import configs, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.results import Result
from expkit.runtime import process_state
from expkit.storage import atomic

if TYPE_CHECKING:
    from expkit.commands.request import Request


@dataclasses.dataclass(frozen=True)
class Job:
    """Runs `config`, a resolved copy without launcher or sweep, so that editing the user's files changes nothing.

    The config names a copy of the user's code, which the job imports if the originals have been edited.

    Attributes:
        config: None means the run's own stored config.
        modules: The hash of each of the user's modules at launch. The run records it.
        result_file: Where the job writes its result, as JSON.
    """

    config: Path | None
    run_dir: Path
    mode: str
    checkpoint: str | None
    allow_changes: bool
    eval_timeout: float
    modules: dict[str, str] | None
    bindings: tuple[str, ...] = ()
    prints_result: bool = True
    result_file: Path | None = None
    format: str = dataclasses.field(default="saved_model", kw_only=True)

    @classmethod
    def freeze(cls, request: Request, spec: Spec, run: RunDirectory) -> Job:
        run.adopt()
        config = run.logs / "launches" / f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}.gin"
        configs.keep_code(spec, run)
        atomic.write_text(config, configs.text(spec, defaults=False))
        modules = provenance.hashes(spec.modules)
        return cls(
            config, run.path, request.mode, request.checkpoint, request.allow_changes, request.eval_timeout, modules
        )

    def __call__(self) -> Result:
        output = contextlib.nullcontext() if self.prints_result else contextlib.redirect_stdout(io.StringIO())
        with process_state.restored(), output:
            process_state.set_environment(provenance.LAUNCHED_WITH, json.dumps(self.modules))
            result = expkit.run(
                self.config,
                self.bindings,
                mode=self.mode,
                run_dir=self.run_dir,
                checkpoint=self.checkpoint,
                allow_changes=self.allow_changes,
                eval_timeout=self.eval_timeout,
                format=self.format,
            )
        if self.result_file:
            self.result_file.write_text(json.dumps(result))
        return result
