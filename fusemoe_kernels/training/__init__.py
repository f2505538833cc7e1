"""Training FuseMoE on your own data, and predicting with it."""

from fusemoe_kernels.training.estimator import Estimator
from fusemoe_kernels.training.fitting import Fit, cross_fit
from fusemoe_kernels.training.metrics import auroc
from fusemoe_kernels.training.predictor import Predictor
from fusemoe_kernels.training.problem import Labelled
from fusemoe_kernels.training.recipe import Recipe, build_model, with_magnitudes
from fusemoe_kernels.training.step import GraphedStep, TrainingStep

__all__ = [
    "Estimator",
    "Fit",
    "GraphedStep",
    "Labelled",
    "Predictor",
    "Recipe",
    "TrainingStep",
    "auroc",
    "build_model",
    "cross_fit",
    "with_magnitudes",
]
