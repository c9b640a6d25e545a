"""Draws docs/images/primer.png from made-up points: `python docs/draw_primer.py`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#8a949e"

rng = np.random.default_rng(0)
figure = Figure(figsize=(9.6, 3.1), dpi=100, layout="constrained")
left, middle, right = figure.subplots(1, 3)
cav = np.array([0.9, 0.44])

others, concept = rng.normal(0, 0.45, (40, 2)), rng.normal(0, 0.35, (20, 2)) + 2.2 * cav
left.scatter(*others.T, s=14, color=GREY)
left.scatter(*concept.T, s=14, color=ORANGE)
left.arrow(0, 0, *2.0 * cav, width=0.04, color="black")
left.text(-1, -1.35, "other examples", color="#59636e")
left.text(1.1, 1.9, "with a ruler", color=ORANGE)
left.text(1.05, 0.05, "CAV", weight="bold")
left.set(title="1. Find the concept's direction", xlabel="activations at one layer")

angles = np.array([-0.9, -0.5, -0.2, 0, 0.2, 0.5, 0.8, 1.1, 2.2, -2.3]) + np.arctan2(cav[1], cav[0])
for angle in angles:
    gradient = np.array([np.cos(angle), np.sin(angle)])
    middle.arrow(0.9, 0.4, *1.1 * gradient, width=0.02, color=BLUE if gradient @ cav > 0 else GREY)
middle.arrow(0.9, 0.4, *1.8 * cav, width=0.04, color="black")
middle.text(2.35, 1.5, "CAV", weight="bold")
middle.text(-0.9, -1.35, "8 of 10 lean its way: score 0.8", color=BLUE)
middle.set(title="2. Ask if the output rises along it", xlabel='gradients of "malignant", for 10 examples')

for ax in (left, middle):
    ax.set(xlim=(-1.2, 3.1), ylim=(-1.5, 2.3), xticks=[], yticks=[])

right.bar(["without a ruler", "with a ruler"], [22, 75], width=0.55, color=[GREY, ORANGE])
right.annotate("", (0.5, 75), (0.5, 22), arrowprops={"arrowstyle": "<->"})
right.text(0.45, 50, "reliance:\n53 points", ha="right", weight="bold")
right.set(title="3. Measure what it does", ylabel='probability of "malignant", %', ylim=(0, 100))
right.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).parent / "images/primer.png")
