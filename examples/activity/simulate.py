"""Writes raw/: simulated recordings of a wrist's accelerometer, in place of real ones. The study does not run this."""

from pathlib import Path

import numpy as np

HERTZ, SECONDS, SUBJECTS = 20, 16, 12
# Movements a second, their strength in g, and the share of the second harmonic, which is the impact of a step.
ACTIVITIES = {"walk": (1.7, 0.35, 0.5), "stairs": (1.5, 0.4, 0.9), "jog": (2.3, 0.6, 0.6), "cycle": (1.4, 0.3, 0.1)}


def recording(random: np.random.Generator) -> list[str]:
    # Each person has a pace and a vigour of their own, and wears the sensor at another angle.
    pace, vigour, (gravity, swing) = random.normal(1, 0.05), random.normal(1, 0.1), random.normal(0, 0.15, (2, 3))
    gravity, swing = (axis / np.linalg.norm(axis) for axis in (gravity + np.eye(3)[2], swing + np.eye(3)[0]))
    rows = []
    for activity, (rate, strength, impact) in ACTIVITIES.items():
        phase = 2 * np.pi * np.cumsum(rate * pace * random.normal(1, 0.05, HERTZ * SECONDS)) / HERTZ
        motion = np.outer(np.sin(phase), swing) + impact * np.outer(np.sin(2 * phase), gravity)
        signal = gravity + vigour * strength * motion + random.normal(0, 0.15, motion.shape)
        rows += [f"{activity},{x},{y},{z}" for x, y, z in np.rint(100 * signal).astype(int)]
    return ["activity,x,y,z", *rows]


if __name__ == "__main__":
    for subject in range(1, SUBJECTS + 1):
        lines = recording(np.random.default_rng(subject))
        Path(__file__).with_name("raw").joinpath(f"subject{subject:02}.csv").write_text("\n".join(lines) + "\n")
