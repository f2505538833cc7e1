"""The recipe of `fusemoe-kernels train`, through the kernels as compiled for real cards."""

import itertools
from unittest import mock

import pytest
import torch

from fusemoe_kernels.data import Samples, Scaler
from fusemoe_kernels.demo.cohort import simulated_cohort
from fusemoe_kernels.training.folds import Epochs
from fusemoe_kernels.training.recipe import Recipe, build_model, with_magnitudes
from fusemoe_kernels.training.step import TrainingStep
from tests.support.offline import compile_offline
from tests.support.simulator.card import run_simulated

pytest.importorskip("triton")


def train(data, recipe, steps, attention_dropout):
    """Each step's loss, and the weights after the last."""
    inputs = Samples.from_records(data.records)
    scaler = Scaler.fit(inputs)
    samples, rows = scaler(inputs).map(with_magnitudes), torch.arange(len(data.labels))
    torch.manual_seed(0)
    model = build_model(scaler.channels, scaler.static, recipe, attention_dropout=attention_dropout)
    step, order = TrainingStep(model, recipe), torch.Generator().manual_seed(0)
    batches = Epochs(samples, data.labels.float(), rows, recipe.batch_size, order)
    losses = torch.stack([step.in_parts(parts) for parts in itertools.islice(batches, steps)])
    return losses, torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def train_on_simulated_stays(attention_dropout):
    return train(simulated_cohort(96, 0).train, Recipe(batch_size=16), 6, attention_dropout)


def first_step():
    # No kernel runs, so the gate's indices are whatever their memory held.
    with mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):
        train(simulated_cohort(64, 0).train, Recipe(), 1, 0.0)


def test_the_first_step_compiles_each_kernel_once():
    launches = compile_offline(first_step, [90], "variants")
    assert len({each.variant for each in launches}) == len({each.kernel for each in launches}) <= 17


@pytest.mark.slow
@pytest.mark.parametrize("attention_dropout", [0.0, 0.1])
@pytest.mark.parametrize("architecture", [86, 90])
def test_training_follows_the_cpu_and_has_no_race(architecture, attention_dropout):
    forwards, backwards = (
        run_simulated(
            train_on_simulated_stays, attention_dropout, architecture=architecture, backwards=order
        )
        for order in (False, True)
    )
    expected_losses, _ = train_on_simulated_stays(attention_dropout)
    assert {"gate_kernel", "_narrow_backward_kernel"} < {each.kernel for each in forwards.launches}
    torch.testing.assert_close(forwards.result[0], expected_losses, rtol=1e-5, atol=0)
    torch.testing.assert_close(backwards.result, forwards.result, rtol=0, atol=0)
