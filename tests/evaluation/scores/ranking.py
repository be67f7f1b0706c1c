"""AUC and average precision by their definitions, since expkit takes both from scikit-learn."""

import numpy as np


def auc(truth, scores):
    """The share of pairs in which the positive outscores the negative. A tie counts half."""
    return np.mean((np.sign(scores[truth > 0, None] - scores[truth == 0]) + 1) / 2)


def average_precision(truth, scores):
    """The mean, over the positives, of the precision among all examples that score at least as high."""
    return np.mean([truth[scores >= score].mean() for score in scores[truth > 0]])
