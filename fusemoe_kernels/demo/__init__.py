"""Two cohorts to try `fk.training` on: a simulated one, and PhysioNet 2012."""

from fusemoe_kernels.demo.cohort import Cohort, Labelled, physionet_cohort, simulated_cohort
from fusemoe_kernels.training.fitting import Fit, cross_fit
from fusemoe_kernels.training.metrics import auroc
from fusemoe_kernels.training.predictor import Predictor
from fusemoe_kernels.training.recipe import Recipe, build_model, with_magnitudes
from fusemoe_kernels.training.step import GraphedStep, TrainingStep

__all__ = [
    "Cohort",
    "Fit",
    "GraphedStep",
    "Labelled",
    "Predictor",
    "Recipe",
    "TrainingStep",
    "auroc",
    "build_model",
    "cross_fit",
    "physionet_cohort",
    "simulated_cohort",
    "with_magnitudes",
]
