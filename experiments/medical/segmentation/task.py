"""Learns to segment scans from random patches, and scores and predicts them whole."""

from __future__ import annotations

import dataclasses
import json
import logging
import textwrap
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import keras
import numpy as np
import tensorflow as tf

from expkit.augment.scan_patches import ScanPatches
from expkit.build_facts import remembered
from expkit.data.faults import read_in_python
from expkit.data.scans import finder, volumes
from expkit.data.scans.grid import Grid, Normalization
from expkit.data.scans.prepared import Scan, prepared
from expkit.data.scans.source import FACTS, FEATURE
from expkit.data.source import DataInfo, Features
from expkit.errors import UsageError
from expkit.experiments.medical import slices
from expkit.experiments.medical.segmentation import inference, masks, patches, sides
from expkit.experiments.medical.segmentation.cases import Cases
from expkit.experiments.medical.segmentation.plan import Plan
from expkit.experiments.medical.segmentation.targets import targets_of
from expkit.losses import CrossEntropy, Loss, SoftDice
from expkit.models.unet import planned_unet
from expkit.parameters import (
    AugmentFactory,
    Evaluation,
    Fraction,
    LossFactory,
    ModelFactory,
    NonNegativeFloat,
    OverriddenBy,
    PositiveFloat,
    PositiveInt,
    Range,
)
from expkit.prediction import Prediction
from expkit.protocols import Serve
from expkit.randomness import Random
from expkit.registry import register
from expkit.task import Metric, Step, Task

log = logging.getLogger(__name__)


@register("task", "segment")
class Segment(Task):
    """Segments the scans of `dataset.nifti`. Settings that are None are planned from the training split.

    Sizes are in RAS order: left to right, back to front, and bottom to top.

    Args:
        network: Maps a patch to feature maps of the same size, to which the task adds the classifier. It is called
            with the patch's shape, and with the strides and the kernel sizes of the plan's levels.
        spacing: The size in millimetres of the voxels that the network sees.
        normalization: 'ct', 'mri', 'zscore', 'rescale_to_0_1', 'rgb_to_0_1' or 'none', for all channels or as a list
            with one for each.
        patch_size: The size of a training patch and of a window, in voxels.
        patch_voxels: The most voxels that a planned patch may have. Memory and time per step grow in proportion.
        depth: The number of the network's resolution levels.
        foreground: The share of patches that are placed on a structure. The others lie anywhere.
        augment: The augmentation of patches.
        losses: The losses, which are added.
        overlap: By how much of their size neighbouring windows overlap at least, in evaluation and prediction.
        mirror_windows: Whether to average each window with its mirror images, along the axes mirrored in training.
        surface_tolerance: The distance in millimetres within which the surface Dice counts a border as right.
    """

    def __init__(
        self,
        network: ModelFactory = planned_unet,
        spacing: Sequence[PositiveFloat] | None = None,
        normalization: Normalization | Sequence[Normalization] | None = None,
        patch_size: Sequence[PositiveInt] | None = None,
        patch_voxels: Annotated[int, Range(at_least=512), OverriddenBy("patch_size")] = 128**3,
        depth: PositiveInt | None = None,
        foreground: Fraction = 0.33,
        augment: AugmentFactory = ScanPatches,
        losses: Sequence[LossFactory] = (SoftDice, CrossEntropy),
        overlap: Evaluation[Annotated[float, Range(at_least=0, at_most=0.9)]] = 0.5,
        mirror_windows: Evaluation[bool] = True,
        surface_tolerance: Evaluation[NonNegativeFloat] = 1.0,
    ) -> None:
        self._network, self._foreground, self._augment = network, foreground, augment()
        self._spacing, self._normalization = spacing, normalization
        self._patch_size, self._patch_voxels, self._depth = patch_size, patch_voxels, depth
        self._overlap, self._mirror_windows, self._tolerance = overlap, mirror_windows, surface_tolerance
        self._losses: list[Loss] = [loss() for loss in losses]
        if not losses or any("mask" not in getattr(loss, "kinds", ()) for loss in self._losses):
            raise UsageError("task.segment.losses needs one or more losses that compare masks.")
        if not isinstance(self._augment, ScanPatches):
            raise UsageError("task.segment.augment must be @augment.scan_patches, or a subclass of it.")
        self.loss_spans_batch = any(loss.spans_batch for loss in self._losses)

    def build(self, data: DataInfo) -> keras.Model:
        if FACTS not in data.facts:
            raise UsageError("task.segment needs the scans of @dataset.nifti. For HDF5 samples, use task.medical.")
        self._scans = scans = data.facts[FACTS]
        if scans["without_mask"] or not scans["structures"]:
            lack = f"the case {scans['without_mask']!r} has none" if scans["without_mask"] else "all are empty"
            raise UsageError(f"task.segment needs masks, and {lack}. For classes and survival, use classify_scans.gin.")
        self._targets = targets_of(scans)
        self._values = self._targets.values
        # A patch without labelled voxels has no weight, so the means of micro-batches are not the batch's.
        self.loss_spans_batch |= "ignore" in scans
        # A run keeps its plan, even if a later version would plan otherwise.
        planned = remembered("mirror axes", lambda: [] if sides.can_be_sided(scans) else [0])
        self._mirror_axes = sorted(set(planned if self._augment.mirror_axes is None else self._augment.mirror_axes))
        settings = (self._spacing, self._normalization, self._patch_size, self._patch_voxels, self._depth)
        self.plan = Plan.from_json(remembered(f"plan {json.dumps(settings)}", self._choose_plan))

        shape = (*self.plan.patch_size, len(scans["channels"]))
        image = keras.Input(shape, name="image")
        maps = self._network(shape, self.plan.strides, self.plan.kernels)(image)
        if tuple(getattr(maps, "shape", ()))[1:-1] != shape[:-1]:
            raise UsageError(f"task.segment.network must return one tensor of the patch's size, {list(shape[:-1])}.")
        return keras.Model(image, keras.layers.Dense(self._targets.width, dtype="float32", name="logits")(maps))

    def initialize(self, model: keras.Model) -> None:
        scored = self._targets.scored.items()
        structures = ", ".join(
            f"{'+'.join(str(self._values[own]) for own in classes)} {name}" for name, classes in scored
        )
        log.info("Segmenting %s, by this plan:\n%s", structures, textwrap.indent(self._plan_text(), "  "))

    def prepare(self, example: Features, rng: Random, training: bool) -> Features:
        def cut(feature: bytes, draws: np.ndarray, matrix: np.ndarray) -> dict[str, np.ndarray]:
            case = prepared(Scan.decode(feature), self.plan.grid, self._values)
            corner = patches.corner_of(case, self.plan, draws, self._foreground)
            return dict(zip(("image", "mask"), patches.cut(case, self.plan, corner, matrix), strict=True))

        size, channels = self.plan.patch_size, len(self._scans["channels"])
        specs = {"image": tf.TensorSpec([*size, channels]), "mask": tf.TensorSpec(size, tf.uint8)}
        # A lone slice counts as a thick one, which is not tilted out of its plane.
        spacing = self.plan.grid.spacing
        spacing = [own if side > 1 else 1000 * max(spacing) for own, side in zip(spacing, size, strict=True)]
        matrix = self._augment.matrices(rng, spacing, self._mirror_axes)[0]
        return read_in_python(cut, [example[FEATURE], rng.uniform(patches.DRAWS)[0], matrix], specs)

    def loss(self, model: keras.Model, batch: Features, step: Step) -> tuple[tf.Tensor, Features]:
        logits = model(self._augment.intensities(batch["image"], step.random), training=True)
        return tf.add_n([self._targets.loss(loss, batch["mask"], logits) for loss in self._losses]), {}

    def preview(self, batch: Features, step: Step) -> Features:
        target = tf.one_hot(tf.cast(batch["mask"], tf.int32), len(self._values))
        mask, image = slices.fullest_slices(target, self._augment.intensities(batch["image"], step.random))
        return {"patch": slices.overlay(image, mask)}

    def evaluate_whole(self, example: Mapping[str, Any], serve: Serve, batch_size: int) -> dict[str, Any]:
        scan = Scan.decode(example[FEATURE])
        header = volumes.Header.read(scan.images[0])
        truth = scan.classes(header, self._values)
        predicted = inference.classes_of(scan.images, [self.segmenter(serve, batch_size)])
        scan.require_unchanged()
        return Cases(self._targets).measure(scan, header, truth, predicted, self._tolerance)

    def metrics(self) -> Sequence[Metric]:
        return [Cases(self._targets)]

    def summarize(self, scores: Mapping[str, float]) -> tuple[dict[str, float], dict[str, bytes]]:
        return {}, {"plan.gin": f"{self._plan_text()}\n".encode()}

    def serving_inputs(self, data: DataInfo) -> dict[str, tf.TensorSpec]:
        """The export takes windows that are already resampled and normalised as the plan says."""
        return {"image": tf.TensorSpec([None, *self.plan.patch_size, len(self._scans["channels"])])}

    def serve(self, model: keras.Model, inputs: Features) -> Features:
        mirrorings: list[list[int]] = [[]]
        for axis in self._mirror_axes if self._mirror_windows else ():
            mirrorings += [[*axes, axis + 1] for axes in mirrorings]
        total = tf.zeros([])
        for axes in mirrorings:
            with tf.control_dependencies([total]):  # One after another, so that memory holds one's activations.
                mirrored = _mirrored(tf.identity(inputs["image"]), axes)
            total += _mirrored(self._targets.probabilities(model(mirrored, training=False)), axes)
        return {"probabilities": total / len(mirrorings)}

    def predict_files(self, prediction: Prediction) -> int:
        cases = finder.to_predict(prediction.input, self._scans, prediction.table_settings.get("encoding"))
        segmenters = []
        for member in prediction.members:
            assert isinstance(member.task, Segment)
            segmenters.append(member.task.segmenter(member.predict, prediction.batch_size))
        masks.write_all(cases, segmenters, self._values, prediction)
        return len(cases)

    def segmenter(self, serve: Serve, batch_size: int) -> inference.Segmenter:
        return inference.Segmenter(self.plan, self._targets, serve, self._overlap, batch_size)

    def _choose_plan(self) -> dict[str, Any]:
        grid = Grid.choose(self._scans, self._spacing, self._normalization, "task.segment")
        return dataclasses.asdict(Plan.choose(self._scans, grid, self._patch_size, self._patch_voxels, self._depth))

    def _plan_text(self) -> str:
        return f"{self.plan.bindings()}\naugment.scan_patches.mirror_axes = {self._mirror_axes}"


def _mirrored(values: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    """One axis at a time, since LiteRT crashes on an empty list of axes and refuses one with gaps."""
    for axis in axes:
        values = tf.reverse(values, [axis])
    return values
