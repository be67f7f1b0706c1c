"""Opens an experiment's data sets, and describes them so that a change can be noticed."""

import functools
from collections.abc import Mapping
from typing import Any

import keras

from expkit.config import settings
from expkit.config.factory import Factory
from expkit.config.settings import Settings
from expkit.data import Source
from expkit.data.splits import names_test
from expkit.errors import TooManyFolds, UsageError
from expkit.experiment import Experiment, instantiate
from expkit.runs import origin
from expkit.session.checkpoint import Checkpoint, collecting_parents


class Sources:
    """Opens each data set when it is first needed. It needs no strategy and no model.

    Attributes:
        parents: The other runs that have been loaded to make the training data.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self.parents: list[Checkpoint] = []

    @functools.cached_property
    def training(self) -> Source:
        keras.utils.set_random_seed(self._experiment.seed)
        with collecting_parents() as parents:
            source = instantiate(self._experiment.train_data, Source)
        self.parents += parents
        if not source.info.examples:
            raise UsageError(f"{self._experiment.train_data!r} has no examples.")
        return source

    @functools.cached_property
    def evaluation(self) -> list[tuple[str, Source, Any]]:
        """Each set's name, source and factory. A factory may return several, of which '' takes the factory's name."""
        found = []
        for name, factory in (self._experiment.eval_data or {}).items():
            keras.utils.set_random_seed(self._experiment.seed)
            made = factory()
            for own_name, source in (made if isinstance(made, Mapping) else {"": made}).items():
                if not isinstance(source, Source) or not source.info.examples:
                    raise UsageError(f"{factory!r} must return a Source with at least one example.")
                found.append((own_name or name, source, factory))
        return found

    @functools.cached_property
    def reference(self) -> dict[str, tuple[Source, Any]]:
        """The source and the factory of each set in `Experiment.reference_data`, by name."""
        found = {}
        for name, factory in (self._experiment.reference_data or {}).items():
            keras.utils.set_random_seed(self._experiment.seed)
            found[name] = instantiate(factory, Source), factory
        return found

    @functools.cached_property
    def training_inputs(self) -> Settings:
        info = self.training.info
        return origin.of_data(None, info.examples, info.fingerprint, self.training.checksum(), info.class_names)

    @functools.cached_property
    def evaluation_inputs(self) -> Settings:
        inputs: Settings = {}
        references = [(origin.REFERENCE + name, *found) for name, found in self.reference.items()]
        for name, source, factory in (*self.evaluation, *references):
            # Settings such as an image size change the examples but not the files, and may be shared with training.
            behind = settings.flatten([factory]) if isinstance(factory, Factory) else {}
            chosen = [
                (key.rpartition("/")[2], setting["value"])
                for key, setting in behind.items()
                if not (setting["default"] or setting.get("is_path") or setting["role"] == "operating")
            ]
            info = source.info
            inputs |= origin.of_data(name, info.examples, info.fingerprint, source.checksum(), info.class_names, chosen)
            origin.mark_set(inputs, name, info.is_test or names_test(name) or self._is_named_test(behind))
        return inputs

    def _is_named_test(self, behind: Settings) -> bool:
        """Whether the settings behind an evaluation set name a test split, or a file of one that training lacks."""
        training = self._experiment.train_data
        shared = {s["value"] for s in settings.flatten([training]).values()} if isinstance(training, Factory) else set()
        for key, setting in behind.items():
            # Lists are skipped: only the data set knows which entry gave which evaluation set.
            if setting["value"].startswith("'") and setting["role"] != "operating":
                is_own_file = setting.get("is_path") and setting["value"] not in shared
                if (key.endswith(".split") or is_own_file) and names_test(setting["value"].rpartition("/")[2]):
                    return True
        return False

    def readable_inputs(self) -> tuple[Settings, list[str]]:
        """Returns the inputs of whatever data can be opened, and a sentence about each change that could be missed."""
        inputs: Settings = {}
        doubts = []
        for kind in ("training", "evaluation"):
            try:
                inputs |= getattr(self, f"{kind}_inputs")
            except TooManyFolds:
                raise
            except (UsageError, OSError) as error:
                doubts.append(f"The {kind} data cannot be read: {error}")
        if unknown := origin.without_checksum(inputs):
            doubts.append(f"The {unknown[0]} has no fingerprint, so a change to its examples would go unnoticed.")
        return inputs, doubts
