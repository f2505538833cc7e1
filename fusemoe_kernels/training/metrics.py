"""Scores of predictions, from scikit-learn, with intervals from resampling the subjects."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusemoe_kernels.data.cells import read_numbers
from fusemoe_kernels.training.tasks import Task

RESAMPLES = 200
CALIBRATION_BINS = 10
TITLES = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "brier": "Brier score",
    "observed_to_expected": "Observed / expected",
    "calibration_slope": "Calibration slope",
    "accuracy": "Accuracy",
    "log_loss": "Log loss",
    "r2": "R2",
    "rmse": "RMSE",
    "mae": "MAE",
}

# By (name of the output, name of the score). The output None stands for the whole task.
Scores = dict[tuple[str | None, str], float]


def evaluate(task: Task, predictions: Tensor, labels: Tensor, subjects: Tensor) -> dict[str, Any]:
    """What `metrics.json` holds on one set of predictions [N, O]. A missing label is left out.

    Each score has a "value", and "low" and "high" for its 95% interval. A score that the labels
    leave undefined, such as the AUROC of one class, is None.
    """
    rows = (~labels.isnan()).any(1)
    predicted, true = predictions[rows].numpy(), task.targets(labels[rows]).double().numpy()
    scores = _scores(task, predicted, true)
    intervals = _bootstrap(
        lambda drawn: _scores(task, predicted[drawn], true[drawn]), subjects[rows]
    )
    report: dict[str, Any] = {"samples": len(true), "subjects": len(subjects[rows].unique())}
    outputs: dict[str, dict[str, Any]] = {name: {} for name in task.output_names}
    for (output, name), value in scores.items():
        numbers = [value, *intervals[output, name]] if np.isfinite(value) else [np.nan] * 3
        entry = dict(zip(("value", "low", "high"), map(_plain, numbers), strict=True))
        (report if output is None else outputs[output])[name] = entry
    for name, own_predicted, own_true in _columns(task, predicted, true):
        own = report if len(outputs) == 1 else outputs[name]
        own |= _calibration(task, own_predicted, own_true)
    return report if len(outputs) == 1 else report | {"outputs": outputs}


def main_score_name(task: Task) -> str:
    """The score that models are compared by. Higher is better."""
    return "r2" if task.kind == "regression" else "auroc"


def main_score(task: Task, predictions: Tensor, labels: Tensor) -> float | None:
    """The value of that score, or None if the labels leave it undefined."""
    rows = (~labels.isnan()).any(1)
    true = task.targets(labels[rows]).double().numpy()
    return _plain(_scores(task, predictions[rows].numpy(), true)[None, main_score_name(task)])


def describe(report: dict[str, Any]) -> list[str]:
    """A line for each of the whole task's scores in a report from `evaluate`."""
    lines = []
    for name, title in TITLES.items():
        if name in report:
            value, low, high = (
                "undefined" if x is None else f"{x:#.4g}" for x in report[name].values()
            )
            lines.append(f"  {title:<20} {value}" + f"  ({low} to {high})" * (low != "undefined"))
    return lines


def binary_labels(labels: Any, count: int) -> Tensor:
    """`count` labels of 0 and 1, in float32 on the CPU."""
    labels = read_numbers("labels", labels, torch.float32, "cpu")
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"labels must have shape [{count}], one for each record, got {list(labels.shape)}"
        )
    if (found := labels.unique().tolist()) != [0, 1]:
        raise ValueError(f"labels must be 0 and 1, and hold both outcomes, got {found[:5]}")
    return labels.flatten()


def auroc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a sample with label 1 outscores one with label 0; a tie counts half.

    Args:
        scores: Probabilities or logits [N].
        labels: 0 and 1 [N], with both present.
    """
    from sklearn.metrics import roc_auc_score

    scores = read_numbers("scores", scores, torch.float64, "cpu")
    if scores.ndim == 0 or scores.shape[1:] not in ((), (1,)):
        raise ValueError(f"scores must have shape [N] or [N, 1], got {list(scores.shape)}")
    scores, positive = scores.flatten(), binary_labels(labels, len(scores)).bool()
    if scores.isnan().any():
        raise ValueError("scores must be numbers, got NaN")
    return float(roc_auc_score(positive.numpy(), scores.detach().nan_to_num().numpy()))


def _scores(task: Task, predicted: np.ndarray, true: np.ndarray) -> Scores:
    """Each output's scores, and their means over the outputs that have them."""
    import sklearn
    from sklearn import metrics

    scores: Scores = {}
    scorer = _number_scores if task.kind == "regression" else _probability_scores
    with sklearn.config_context(skip_parameter_validation=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of scores that are undefined, and are reported so
        by_output = {name: scorer(*pair) for name, *pair in _columns(task, predicted, true)}
        for name in by_output[task.output_names[0]]:
            scores[None, name] = np.nanmean([own[name] for own in by_output.values()])
            if len(by_output) > 1:
                scores |= {(output, name): own[name] for output, own in by_output.items()}
        if task.kind == "binary":
            scores[None, "calibration_slope"] = _calibration_slope(predicted, true[:, 0])
        if task.kind == "multiclass" and len(true):
            classes = true.argmax(1)
            scores[None, "accuracy"] = metrics.accuracy_score(classes, predicted.argmax(1))
            scores[None, "log_loss"] = metrics.log_loss(
                classes, predicted, labels=range(true.shape[1])
            )
    return scores


def _columns(
    task: Task, predicted: np.ndarray, true: np.ndarray
) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Each output's name, and its predictions and targets where there is a label."""
    known = ~np.isnan(true)
    return [
        (name, predicted[known[:, i], i], true[known[:, i], i])
        for i, name in enumerate(task.output_names)
    ]


def _probability_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    from sklearn import metrics

    both, positive = 0 < true.sum() < len(true), true.astype(bool)
    return {
        "auroc": metrics.roc_auc_score(positive, predicted) if both else np.nan,
        "auprc": metrics.average_precision_score(positive, predicted) if both else np.nan,
        # The same number as brier_score_loss, without its slow checks of the labels.
        "brier": metrics.mean_squared_error(true, predicted) if len(true) else np.nan,
        "observed_to_expected": true.sum() / predicted.sum(),
    }


def _number_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    from sklearn import metrics

    return {
        "r2": metrics.r2_score(true, predicted) if true.var() > 0 else np.nan,
        "rmse": metrics.root_mean_squared_error(true, predicted) if len(true) else np.nan,
        "mae": metrics.mean_absolute_error(true, predicted) if len(true) else np.nan,
    }


def _calibration_slope(predicted: np.ndarray, true: np.ndarray) -> float:
    """The logit's coefficient in a logistic regression: below 1, the risks are too extreme."""
    from sklearn.linear_model import LogisticRegression

    logits, positive = torch.from_numpy(predicted).logit(1e-15).numpy(), true.astype(bool)
    # Without an overlap of the two classes' logits, the coefficient has no finite best value.
    sides = logits[positive], logits[~positive]
    if not all(map(len, sides)) or max(map(np.min, sides)) >= min(map(np.max, sides)):
        return np.nan
    regression = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-8)
    return regression.fit(logits, positive).coef_.item()


def _calibration(task: Task, predicted: np.ndarray, true: np.ndarray) -> dict[str, Any]:
    """The mean prediction and the share of positives in each tenth of the predictions."""
    from sklearn.calibration import calibration_curve

    if task.kind == "regression" or not len(true):
        return {}
    observed, expected = calibration_curve(
        true, predicted, pos_label=1, n_bins=CALIBRATION_BINS, strategy="quantile"
    )
    return {"calibration": {"predicted": expected.tolist(), "observed": observed.tolist()}}


def _bootstrap(score: Callable[[np.ndarray], Scores], subjects: Tensor) -> dict[Any, np.ndarray]:
    """Each score's 95% interval. Subjects are drawn whole, since their samples are alike."""
    distinct, subject_of = np.unique(subjects.numpy(), return_inverse=True)
    generator, rows, found = np.random.default_rng(0), np.arange(len(subjects)), []
    for _ in range(RESAMPLES):
        drawn = generator.choice(len(distinct), len(distinct))
        found.append(score(rows.repeat(np.bincount(drawn, minlength=len(distinct))[subject_of])))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a score that no draw defines
        return {key: np.nanpercentile([own[key] for own in found], [2.5, 97.5]) for key in found[0]}


def _plain(number: float) -> float | None:
    return float(number) if np.isfinite(number) else None
