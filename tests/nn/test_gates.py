import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fusemoe_kernels as fk
from tests.nn.cases import WIDTH, moe, tokens

GATES = [fk.nn.Gate, fk.nn.MLPGate, fk.nn.AttentionGate, fk.nn.KMeansGate]


def blobs(count=300):
    centres = 10 * torch.eye(WIDTH)[:4]
    return centres, centres.repeat(count // 4, 1) + 0.1 * torch.randn(count, WIDTH)


@pytest.mark.parametrize("kind", ["laplace", "laplace_l1", "gaussian", "softmax"])
def test_gate_is_the_operation_and_starts_balanced(kind):
    gate = fk.nn.Gate(64, 8, kind=kind, temperature=0.5, normalize="all")
    x = torch.randn(2000, 64)
    expected = fk.topk_gate(x, gate.centroids, 2, kind=kind, temperature=0.5, normalize="all")
    assert_close(gate(x), expected)
    assert expected.indices.flatten().bincount().min() > 0.6 * 2000 * 2 / 8


def test_mlp_gate():
    gate, x = fk.nn.MLPGate(WIDTH, 4, hidden=9, temperature=2), torch.randn(5, WIDTH)
    assert_close(gate(x).logits, F.gelu(x @ gate.w1.T + gate.b1) @ gate.w2.T / 2)


def test_a_deep_mlp_gate_has_that_many_hidden_layers_for_each_router():
    gate, x = fk.nn.MLPGate(WIDTH, 4, hidden=9, depth=3, routers=2), torch.randn(2, 5, WIDTH)
    torch.nn.init.normal_(gate.b_middle)
    hidden = F.gelu(F.linear(x[1], gate.w1[1], gate.b1[1]))
    for layer in range(2):
        hidden = F.gelu(F.linear(hidden, gate.w_middle[1, layer], gate.b_middle[1, layer]))
    assert_close(gate(x).logits[1], hidden @ gate.w2[1].T)


def test_a_subclass_needs_only_its_logits():
    class Leading(fk.nn.TopKGate):
        def compute_logits(self, x):
            return x[..., :4]

    x, mask = tokens()
    found = Leading(WIDTH, 4, temperature=2, score="sigmoid", bias_rate=0.1)(x, mask)
    assert_close(found, fk.topk_select(x[..., :4] / 2, 2, token_mask=mask, score="sigmoid"))


def test_attention_gate_averages_its_heads():
    gate, x = fk.nn.AttentionGate(WIDTH, 4, num_heads=3, head_dim=5), torch.randn(7, WIDTH)
    queries = (x @ gate.query_weight.T + gate.query_bias).view(7, 3, 5).transpose(0, 1)
    attention = F.scaled_dot_product_attention(queries, gate.keys, torch.eye(4).expand(3, 4, 4))
    assert_close(gate(x).logits.exp(), attention.mean(0))


@pytest.mark.parametrize("kind", GATES)
def test_stacked_routers_are_separate_gates(kind):
    gate, single = kind(WIDTH, 4, routers=5), kind(WIDTH, 4)
    x, mask = tokens(5, 4)
    stacked = gate(x, mask)
    for g in range(5):
        single.load_state_dict({key: value[g] for key, value in gate.state_dict().items()})
        assert_close([field[g] for field in stacked], list(single(x[g], mask[g])))


def test_noise_has_a_learned_scale_and_enters_the_load():
    layer, x = moe(noisy=True, balance_coef=0.5), torch.randn(4000, WIDTH)
    torch.nn.init.normal_(layer.gate.noise_weight)
    torch.manual_seed(2)
    scale = F.softplus(x @ layer.gate.noise_weight.T) + 0.01
    noise = scale * torch.randn(4000, 4)
    gating = fk.topk_gate(x, layer.gate.centroids, 2, noise=noise)
    torch.manual_seed(2)
    assert_close(layer.gate(x), gating)
    torch.manual_seed(2)
    aux_loss = layer(x)[1]
    assert_close(aux_loss, fk.balance_loss(gating, coef=0.5, noise=noise, noise_scale=scale))
    assert torch.autograd.grad(aux_loss, layer.gate.noise_weight)[0].all()


@pytest.mark.parametrize("k", [1, 3])
def test_exploration_replaces_the_last_choice(k):
    gate, x = fk.nn.Gate(WIDTH, 5, k, explore=0.4), torch.randn(1, WIDTH).expand(6000, -1)
    weights, indices, logits = gate(x)
    best = gate.eval()(x).indices
    assert torch.equal(indices[:, :-1], best[:, :-1])
    expected = torch.full((5,), 0.4 / (6 - k))
    expected[best[0, :-1]] = 0
    expected[best[0, -1]] += 0.6
    assert_close(indices[:, -1].bincount(minlength=5) / 6000, expected, atol=0.02, rtol=0)
    chosen = logits.gather(1, indices)
    assert_close(weights, chosen.softmax(1) if k > 1 else logits.softmax(1).gather(1, indices))
    assert (gate.train()(x, torch.zeros(6000)).indices == -1).all()


def test_centroids_from_data_find_the_clusters():
    centres, x = blobs()
    mask = torch.arange(304) < 300
    gate = fk.nn.Gate(WIDTH, 4)
    gate.init_from_data(F.pad(x, (0, 0, 0, 4), value=torch.nan), mask)
    assert torch.cdist(centres, gate.centroids).amin(1).max() < 0.1


def test_too_few_distinct_tokens_leave_the_other_centroids():
    gate = fk.nn.Gate(WIDTH, 4, routers=2)
    before = gate.centroids.detach().clone()
    gate.init_from_data(torch.ones(2, 9, WIDTH), torch.tensor([[1] * 9, [0] * 9]))
    before[0, 0] = 1
    assert_close(gate.centroids, before)
