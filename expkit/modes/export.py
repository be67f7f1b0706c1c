"""`--mode=export`: writes a SavedModel from a checkpoint, and converts it if `--format` asks for that."""

import contextlib
import dataclasses
import errno
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from expkit import experiment
from expkit.config import gin_state, syntax
from expkit.config.settings import Change
from expkit.config.spec import Spec, load
from expkit.errors import UsageError
from expkit.export import trained
from expkit.export.formats import FORMATS
from expkit.export.writer import ModelWriter
from expkit.modes.conversion import convert
from expkit.runs import checkpoints, configs, converted, origin, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files
from expkit.runs.options import Options
from expkit.runs.record import Record
from expkit.runs.results import Outcome, Result
from expkit.session.checkpoint import WEIGHTS, Checkpoint

log = logging.getLogger(__name__)


def export(options: Options, spec: Spec, run: RunDirectory) -> Result:
    """Exports a checkpoint to export/ in the run, or to --output."""
    if options.output and options.output.exists() and (options.output.is_file() or any(options.output.iterdir())):
        raise UsageError(f"--output must be a new or empty folder, and {options.output} is not.")
    if options.format in converted.FILES and not options.output:
        converted.require_replaceable(run.export / converted.FILES[options.format])
    checkpoint, record = (
        Checkpoint.read(checkpoints.find(run, options.checkpoint or "latest"), WEIGHTS),
        Record.read(run),
    )
    provenance.edits(run, spec)
    if not options.allow_changes:
        Files(spec).require_unchanged(checkpoint.training(record).inputs)

    def restored(checked: Spec) -> ModelWriter:
        return ModelWriter.of_checkpoint(checked, checkpoint, run)

    overrides = training_overrides(spec, checkpoint, record)
    for_training = spec.settings.keys() - spec.keys_behind(*origin.MODEL_PARAMETERS)
    if idle := [change for change in overrides if change.key in for_training]:
        raise _only_for_training(idle)
    earlier = trained.earlier_config(checkpoint, record)
    if overrides:
        with _loaded(run, earlier or run.operative_config.read_text("utf-8")) as own:
            without_overrides = restored(own).exporter.digest()
        if (chosen := restored(spec)).exporter.digest() == without_overrides:
            raise _only_for_training(overrides)
        log.warning("The model is built with other settings than trained it:%s", "".join(f"\n  {c}" for c in overrides))
        folder = _write(chosen, checkpoint.step, options, run)
    elif earlier and needs_own_config(spec, checkpoint, record):
        log.info("The run has changed since step %d, so that step's own config and code are used.", checkpoint.step)
        with _loaded(run, earlier) as own:
            folder = _write(restored(own), checkpoint.step, options, run)
    else:
        folder = _write(restored(spec), checkpoint.step, options, run)
    return Outcome({"global_step": checkpoint.step}, export=folder)


def training_overrides(spec: Spec, checkpoint: Checkpoint, record: Record) -> list[Change]:
    """Returns the training settings in which `spec` differs both from the run's and from the checkpoint's."""
    wanted = {key: setting for key, setting in spec.settings.items() if setting["role"] == "training"}
    stored = (
        {key: setting for key, setting in inputs.items() if setting["role"] == "training"}
        for inputs in (record.settings, checkpoint.training(record).inputs)
    )
    from_run, from_weights = (origin.differences(inputs, wanted) for inputs in stored)
    keys = {change.key for change in from_run}
    return [change for change in from_weights if change.key in keys and not origin.is_data_path(change.key, wanted)]


def needs_own_config(spec: Spec, checkpoint: Checkpoint, record: Record) -> bool:
    """Whether `spec` has the run's latest model or code, and the checkpoint was trained with an earlier one."""
    inputs, model = origin.for_training(origin.of_config(spec)), spec.keys_behind(*origin.MODEL_PARAMETERS)
    from_run, from_weights = (
        [
            change
            for change in origin.differences(stored.inputs, inputs)
            if change.key in model or origin.is_code(change.key)
        ]
        for stored in (record.training, checkpoint.training(record))
    )
    return bool(from_weights and not from_run)


def _only_for_training(changes: Sequence[Change]) -> UsageError:
    listed = "".join(f"\n  {change}" for change in changes)
    return UsageError(
        f"These affect only training, and the weights were trained without them:{listed}\nLeave them out."
    )


@contextlib.contextmanager
def _loaded(run: RunDirectory, config: str) -> Iterator[Spec]:
    source = dataclasses.replace(syntax.read([], [config]), code=syntax.stored_code(config, run.operative_config))
    with gin_state.suspended(), load(source, experiment.COMPONENT) as checked:
        yield checked


def _write(writer: ModelWriter, step: int, options: Options, run: RunDirectory) -> Path:
    conversion = convert(writer, step, FORMATS[options.format]()) if options.format in FORMATS else None

    def publish(folder: Path) -> Path:
        writer.exporter.write(folder, step)
        if not conversion:
            return folder
        converted.publish(file := folder.with_name(converted.FILES[options.format]), *conversion)
        return file

    elsewhere = options.output
    if not elsewhere:
        try:
            with run.lock("export"):
                configs.keep_code(writer.session.provenance.spec.code, run)
                return publish(run.saved_model)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
        log.warning("%s is read-only, so the export goes to a temporary folder. --output names another.", run)
        elsewhere = Path(tempfile.mkdtemp(prefix="expkit-export-"))
    return publish(elsewhere.absolute() / run.saved_model.name)
