"""Decides which runs a sweep or study has, and which of them are still to do."""

import logging
from collections.abc import Iterator, Sequence

from expkit.runs.directory import RunDirectory
from expkit.runs.sweep import StudyRecord
from expkit.studies.stage import Node, Stage

log = logging.getLogger(__name__)


class Planner:
    """Plans the stages that do not depend on results to come, and checks the others. It writes nothing until `begin`.

    Args:
        stages: Parents first.
        record: The study's. A sweep has none, and its one stage is in `folder` itself.
    """

    def __init__(self, stages: Sequence[Stage], folder: RunDirectory, record: StudyRecord | None = None) -> None:
        self.stages, self.folder, self.record = stages, folder, record
        for stage in stages:
            if stage.awaited():
                stage.check()
            else:
                stage.plan()

    @property
    def nodes(self) -> list[Node]:
        return [node for stage in self.stages for node in stage.nodes]

    def begin(self) -> None:
        """Records the plan, after fetching from a mirror or setting everything aside if the request asks for that."""
        self._write_record()
        for stage in self.stages:
            # What a mirror brings back may be finished. A lone search first compares its settings with the copy's.
            if stage.ledger.mirror and (self.record or not stage.space):
                stage.ledger.begin()
                if stage.space and stage.is_planned:
                    stage.plan()
                stage.update([node for node in stage.nodes if not node.is_done])
        for stage in self.stages:
            stage.commit()
            stage.ledger.join_folds()
        self.advance()

    def advance(self) -> None:
        """Plans each stage whose parents have got far enough."""
        for stage in self.stages:
            if not (stage.is_planned or stage.awaited()):
                stage.plan()
                stage.commit()
                left = sum(not node.is_done for node in stage.nodes)
                log.info("%s has %d run(s), of which %d are to run.", stage.name, len(stage.nodes), left)
        self._write_record()

    def ready(self) -> Iterator[Node]:
        """Yields the runs that could start now. Those of later stages come first, so a run follows its parent."""
        return (node for stage in reversed(self.stages) for node in stage.nodes if node.is_ready)

    def has_outdated_child(self) -> bool:
        """True if a finished run has a parent whose weights this command has changed."""
        return any(
            node.stage.ledger.has_other_parent(node.trial)
            for node in self.nodes
            if node.is_done and any(parent.is_tried for parent in node.parents)
        )

    def _write_record(self) -> None:
        if record := self.record:
            record.stages = [stage.name for stage in self.stages]
            record.unplanned = [stage.name for stage in self.stages if not stage.is_closed]
            if not self.folder.study.exists() or StudyRecord.read(self.folder) != record:
                record.write(self.folder)
