"""Finds what a run takes from its parents: paths, the seed, labels, and the values of `study.best_of`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from expkit.config.statements import Binding, Key
from expkit.errors import UsageError
from expkit.runs import files
from expkit.runs.directory import RunDirectory
from expkit.runs.sweep import CASE, FOLD, SEED, is_repeat
from expkit.studies.files import Need
from expkit.studies.sweep import SweepConfig
from expkit.studies.trials import Lineage, Trial


class Parent(NamedTuple):
    """A run of another stage."""

    stage: str
    config: SweepConfig
    trial: Trial
    run: RunDirectory


def of(config: SweepConfig, runs: Mapping[Need, Sequence[Parent]], is_pending: bool) -> Lineage:
    """Returns the lineage of a run of `config`.

    Args:
        runs: One run for each need that is paired, all runs for `after_all`, and the winner's for `best_of`.
        is_pending: These runs only stand in for those to come, so their output need not exist.
    """
    paired = {need: own[0] for need, own in runs.items() if need.is_paired}
    written = [*config.base.bindings, *(b for source in config.included.values() for b in source.bindings)]
    swept = [*(config.sweep.search or ()), *next(config.points())]
    has_own_seed = SEED in swept or any(binding.key == config.seed_key for binding in written)
    shared = {*([] if has_own_seed else [SEED]), *([FOLD] if config.sweep.folds else [])}
    labels = {
        key if key in shared or ":" in key else f"{parent.stage}:{key}": text
        for parent in paired.values()
        for key, text in parent.trial.settings.items()
    }
    # Which checkpoint is a parent's best depends on how it is evaluated.
    is_scored = config.is_job or any(binding.value == "best" for binding in written)
    bindings = []
    aliases: dict[str, str] = {}
    winner: dict[Binding, str | None] = {}
    for need, parents in runs.items():
        if need.kind == "best_of":
            winner = _winner(need, parents[0])
            labels |= {f"{need.stage}:{CASE}": text for key, text in parents[0].trial.settings.items() if key == CASE}
            continue
        bound = dict(_bound(need, parent, is_scored, is_pending) for parent in parents)
        bindings.append(Binding(Key.macro(need.macro), next(iter(bound)) if need.is_paired else [*bound], need.origin))
        aliases |= bound
    if paired and not has_own_seed:
        giver = next((own for own in paired.values() if SEED in own.trial.settings), next(iter(paired.values())))
        bindings.append(
            Binding(config.seed_key, giver.trial.spec.root.arguments["seed"].value, next(iter(paired)).origin)
        )
    return Lineage(
        key=tuple(f"{parent.stage}/{parent.trial.name}" for parent in paired.values()),
        labels=labels,
        parents={need.macro: str(parent.run) for need, parent in paired.items()},
        by_content=frozenset(need.macro for need, parents in runs.items() if parents[0].config.is_job and need.macro),
        bindings=tuple(bindings),
        aliases=aliases,
        winner=winner,
        won_in=next((need.stage for need in runs if need.kind == "best_of"), ""),
        is_pending=is_pending,
    )


def _bound(need: Need, parent: Parent, is_scored: bool, is_pending: bool) -> tuple[str, str]:
    """Returns the path that a macro has for one parent, and what stands for that in an identity."""
    if not parent.config.is_job:
        return str(parent.run), parent.trial.scored_identity if is_scored else parent.trial.identity
    path = parent.run.output / need.file
    if is_pending:
        return str(path), parent.trial.identity
    if not path.exists():
        written = ", ".join(sorted(own.name for own in parent.run.output.iterdir())[:10]) or "nothing"
        raise UsageError(
            f"{need.origin}: {need.stage} has not written {need.file!r}. {parent.run.output} has {written}."
        )
    return str(path), files.digest_of(path)


def _winner(need: Need, parent: Parent) -> dict[Binding, str | None]:
    """Returns the bindings that made a run's setting, each with the name under which it was swept."""
    point: dict[str, Any] = {key: value for key, value in parent.trial.point.items() if not is_repeat(key)}
    included = parent.config.included.get(point.get(CASE, ""))
    earlier = parent.trial.lineage.winner.items()
    found = {Binding(old.key, old.value, need.origin): label for old, label in earlier if old not in parent.trial.idle}
    found |= {Binding(old.key, old.value, need.origin): None for old in (included.bindings if included else ())}
    for key in (key for key in point if key != CASE and key in parent.trial.settings):
        (swept,) = parent.config.bindings({key: point[key]})
        found[Binding(swept.key, swept.value, need.origin)] = key
    return found
