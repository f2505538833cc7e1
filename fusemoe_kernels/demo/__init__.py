"""The training run behind `fusemoe-kernels train`, in parts that can be used on their own."""

from fusemoe_kernels.demo.cohort import Cohort, Labelled, physionet_cohort, simulated_cohort
from fusemoe_kernels.demo.fitting import Fit, cross_fit
from fusemoe_kernels.demo.metrics import auroc
from fusemoe_kernels.demo.predictor import Predictor
from fusemoe_kernels.demo.recipe import Recipe, build_model, with_magnitudes
from fusemoe_kernels.demo.samples import Samples
from fusemoe_kernels.demo.step import GraphedStep, TrainingStep

__all__ = [
    "Cohort",
    "Fit",
    "GraphedStep",
    "Labelled",
    "Predictor",
    "Recipe",
    "Samples",
    "TrainingStep",
    "auroc",
    "build_model",
    "cross_fit",
    "physionet_cohort",
    "simulated_cohort",
    "with_magnitudes",
]
