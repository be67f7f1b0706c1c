"""Compares the supervised baseline, joint training and MT3 on clean and corrupted Fashion-MNIST.

    python benchmarks/mt3_comparison.py RUNS --seeds 0 1 2

All three take the data, encoder, optimizer, batch size and steps of mt3_fashion_mnist.gin. The baseline trains without
augmentation. Runs are kept under RUNS, and a second call resumes them.
"""

import argparse
import collections
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import expkit

METHODS = {
    "meta": [],
    "baseline": [
        "Experiment.task = @task.classification",
        "task.classification.encoder = @model.preact_resnet",
        "task.classification.image_size = 12",
    ],
    "joint": [
        "Experiment.task = @task.joint",
        "task.joint.encoder = @model.preact_resnet",
        "task.joint.image_size = 12",
        "task.joint.hidden_width = 64",
        "task.joint.projection_width = 32",
        "task.joint.augment = @augment.mt3_views",
        "task.joint.batch_augment = @augment.mt3_batch",
        "task.joint.adapt_pairs = 8",
    ],
}
COLUMNS = {"label_top_1_accuracy": "", "accuracy_after_1": ", adapted"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--bindings", nargs="+", default=[], help="For every run, such as DATA_DIR='...'.")
    arguments = parser.parse_args()
    found: dict[str, dict[str, list[float]]] = collections.defaultdict(lambda: {"eval": [], "corrupted": []})
    for seed in arguments.seeds:
        for method, bindings in METHODS.items():
            bindings = [*bindings, f"Experiment.seed = {seed}", *arguments.bindings]
            result = expkit.run("mt3_fashion_mnist.gin", bindings, run_dir=arguments.runs / f"{method}-{seed}")
            for metric, suffix in COLUMNS.items():
                if f"eval/{metric}" in result:
                    for name, values in found[method + suffix].items():
                        values.append(100 * result[f"{name}/{metric}"])
    print("| Model | Clean | Corrupted | Corrupted, by seed |\n|---|---|---|---|")
    for model, sets in sorted(found.items()):
        spreads = [
            f"{statistics.fmean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if values[1:] else "")
            for values in sets.values()
        ]
        print(f"| {model} | {' | '.join(spreads)} | {', '.join(f'{value:.1f}' for value in sets['corrupted'])} |")


if __name__ == "__main__":
    main()
