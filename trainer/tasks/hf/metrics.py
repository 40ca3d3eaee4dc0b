"""Scores of a whole validation set."""

import math
import warnings

import numpy as np


def class_metrics(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """F1 is the plain mean over the classes that occur in the labels or the predictions."""
    from sklearn.metrics import f1_score, matthews_corrcoef

    with warnings.catch_warnings(action="ignore"):  # about sets with one class, or with many
        return {
            "accuracy": float(np.mean(predicted == true)),
            "f1": float(f1_score(true, predicted, average="macro", zero_division=0)),
            "mcc": float(matthews_corrcoef(true, predicted)),
        }


def regression_metrics(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """A constant correlates with nothing, so it scores 0 where the formulas would divide by 0."""
    from scipy.stats import pearsonr, spearmanr

    predicted, true = predicted.astype(np.float64), true.astype(np.float64)
    if not np.isfinite(predicted).all():
        return {"pearson": math.nan, "spearman": math.nan}
    if np.ptp(predicted) == 0 or np.ptp(true) == 0:
        return {"pearson": 0.0, "spearman": 0.0}
    with warnings.catch_warnings(action="ignore"):  # about nearly constant predictions
        return {
            "pearson": float(pearsonr(predicted, true).statistic),
            "spearman": float(spearmanr(predicted, true).statistic),
        }


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
