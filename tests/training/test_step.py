import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fusemoe_kernels as fk
from fusemoe_kernels import demo


def model_and_batches(recipe, device, dtype=torch.float32, fixed_shapes=False):
    records, labels = demo.simulated_cohort(48, 0).train
    inputs = fk.data.collate(records)
    scaler = fk.data.Scaler.fit(inputs)
    prepared = {
        name: (values.to(device, dtype), times.to(device, dtype), mask.to(device))
        for name, (values, times, mask) in demo.with_magnitudes(scaler(inputs)).items()
    }
    batches = fk.data.Samples.from_batch(prepared).batches(range(48), 8, fixed_shapes=fixed_shapes)
    batches = [
        ({name: (x, times.to(dtype), mask) for name, (x, times, mask) in inputs.items()}, rows)
        for inputs, rows in batches
    ]
    model = demo.build_model(scaler.channels, [], recipe, device=device, dtype=dtype)
    return model, [(inputs, labels.to(device, dtype)[rows]) for inputs, rows in batches]


@pytest.mark.parametrize("max_grad_norm", [0.05, 100.0])
def test_equals_the_usual_loop(max_grad_norm):
    recipe = demo.Recipe(max_grad_norm=max_grad_norm, average_decay=0.5)
    model, batches = model_and_batches(recipe, "cpu", torch.float64)
    usual = copy.deepcopy(model)
    groups = fk.nn.parameter_groups(usual, recipe.lr)
    optimizer = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay)
    step, history = demo.TrainingStep(model, recipe), []
    for seed, (inputs, labels) in enumerate(batches[:3]):
        torch.manual_seed(seed)
        logits, aux_loss = usual(inputs)
        loss = F.binary_cross_entropy_with_logits(logits[:, 0], labels) + aux_loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(usual.parameters(), max_grad_norm)
        optimizer.step()
        history.append(copy.deepcopy(usual.state_dict()))
        torch.manual_seed(seed)
        assert_close(step(inputs, labels), loss)

    averaged = step.averaged_model()
    assert_close(model.state_dict(), usual.state_dict())
    for name, found in averaged.state_dict().items():
        first, second, third = (weights[name] for weights in history)
        assert_close(found, (first + 2 * second + 4 * third) / 7)
    assert model.training
    assert not averaged.training
    assert [group["lr"] for group in step.optimizer.param_groups] == [recipe.lr, recipe.lr * 0.1]


def test_a_batch_in_parts_takes_the_step_of_the_whole():
    recipe = demo.Recipe(dropout=0.0, modality_dropout=0.0)
    model, [(inputs, labels), *_] = model_and_batches(recipe, "cpu", torch.float64)
    model.blocks[0].moe.balance_coef = 0.0  # the only term that is not a mean over samples
    whole, parted = (demo.TrainingStep(copy.deepcopy(model), recipe) for _ in range(2))
    parts = [
        ({name: tuple(x[rows] for x in entry) for name, entry in inputs.items()}, labels[rows])
        for rows in (slice(0, 7), slice(7, 8))
    ]
    for _ in range(2):
        assert_close(parted.in_parts(parts), whole(inputs, labels))
    assert_close(parted.model.state_dict(), whole.model.state_dict())


def test_a_kmeans_gate_trains_and_the_average_has_its_centroids():
    recipe = demo.Recipe(gate="kmeans")
    model, batches = model_and_batches(recipe, "cpu")
    usual, step = copy.deepcopy(model), demo.TrainingStep(model, recipe)
    before = model.blocks[0].moe.gate.centroids.clone()
    optimizer = torch.optim.SGD(usual.parameters(), lr=0)
    torch.manual_seed(0)
    sum(part.sum() for part in usual(batches[0][0])).backward()
    optimizer.step()
    torch.manual_seed(0)
    step(*batches[0])
    found = step.averaged_model().blocks[0].moe.gate.centroids
    assert not torch.equal(found, before)
    assert_close(found, usual.blocks[0].moe.gate.centroids)


def test_a_step_that_no_longer_holds_the_parameters_says_so():
    model, batches = model_and_batches(demo.Recipe(), "cpu")
    first, _ = (demo.TrainingStep(model, demo.Recipe()) for _ in range(2))
    with pytest.raises(RuntimeError, match="make a new one"):
        first(*batches[0])


def test_a_graph_of_the_reference_is_refused_before_any_step():
    model = demo.build_model({"x": 1}, [], demo.Recipe())
    with fk.use_backend("reference"), pytest.raises(ValueError, match="cannot be captured"):
        demo.GraphedStep(model, demo.Recipe())


@pytest.mark.gpu
def test_a_graph_replays_the_eager_step():
    recipe = demo.Recipe(dropout=0.0, modality_dropout=0.0)
    model, batches = model_and_batches(recipe, "cuda", fixed_shapes=True)
    eager, graphed = (
        demo.TrainingStep(copy.deepcopy(model), recipe),
        demo.GraphedStep(model, recipe),
    )
    assert_close([graphed(*batch) for batch in batches], [eager(*batch) for batch in batches])
    assert_close(graphed.averaged_model().state_dict(), eager.averaged_model().state_dict())
