"""All that an experiment's results follow from: its settings, code, files and data."""

import dataclasses
import functools

from expkit.config.settings import Settings
from expkit.config.spec import Spec
from expkit.experiment import Experiment
from expkit.runs import origin
from expkit.runs.files import Files
from expkit.session.sources import Sources


@dataclasses.dataclass(frozen=True)
class Provenance:
    """Describes a checked config as the inputs that `runs.origin` compares. It needs no devices and no model."""

    spec: Spec
    experiment: Experiment
    sources: Sources
    files: Files

    @classmethod
    def of(cls, spec: Spec) -> "Provenance":
        experiment = spec.root()
        return cls(spec, experiment, Sources(experiment), Files(spec))

    @functools.cached_property
    def config_inputs(self) -> Settings:
        """The settings and the code."""
        return origin.of_config(self.spec)

    @property
    def inputs(self) -> Settings:
        """The settings, the code, the files and all of the data, which it opens."""
        return self.evaluation_inputs | self.sources.training_inputs

    @property
    def evaluation_inputs(self) -> Settings:
        """`inputs` without the training data."""
        return self.config_inputs | self.files.inputs() | self.sources.evaluation_inputs

    @property
    def score_inputs(self) -> Settings:
        """The settings, data, code and files that affect evaluation."""
        return origin.for_scores(self.evaluation_inputs, self.spec)

    @functools.cached_property
    def test_splits(self) -> dict[str, bool]:
        """Whether each evaluation set is a test split, by its name."""
        return origin.sets_of(self.sources.evaluation_inputs)
