import torch
from torch.testing import assert_close

import fusemoe_kernels as fk
from tests.nn.cases import NAMES, WIDTH


def test_the_embedding_stands_in_for_each_sample():
    layer = fk.nn.MissingModalities(NAMES, WIDTH, penalty=0.5)
    a, b = torch.randn(2, 4, WIDTH), torch.randn(2, WIDTH)
    a[1] = torch.nan
    filled, aux_loss = layer({"b": b, "a": a}, {"a": torch.tensor([True, False])})
    own = layer.embeddings
    expected = {
        "a": torch.stack([a[0], own[0].expand(4, -1)]),
        "b": b,
        "c": own[2].expand(2, 4, -1),
    }
    assert_close(filled, expected)
    assert_close(aux_loss, 0.5 * own.norm(dim=1).square().mean())


def test_embeddings_start_from_the_mean_of_the_present():
    layer, x = fk.nn.MissingModalities(NAMES, WIDTH), torch.randn(3, 4, WIDTH)
    expected = layer.embeddings.detach().clone()
    expected[0] = x[[0, 2]].mean((0, 1))
    layer.init_from_data({"a": x, "b": x}, {"a": torch.tensor([1, 0, 1]), "b": torch.zeros(3)})
    assert_close(layer.embeddings, expected)


def test_modality_dropout_always_leaves_one():
    layer, x = fk.nn.MissingModalities(NAMES, WIDTH, dropout=0.4), torch.ones(8000, WIDTH)

    def kept():
        filled, _ = layer({"a": x, "b": x})
        return torch.stack([filled[name][:, 0] == 1 for name in NAMES]).float()

    assert kept().sum(0).min() == 1
    rate = 0.6 + 0.4**2 / 2
    assert_close(kept().mean(1), torch.tensor([rate, rate, 0]), atol=0.02, rtol=0)
    layer.eval()
    assert kept()[:2].all()


def test_stacked_encodings_give_the_same():
    layer, x = fk.nn.MissingModalities(NAMES, WIDTH, dropout=0.3), torch.randn(3, 9, 4, WIDTH)
    present = torch.rand(3, 9) < 0.6
    torch.manual_seed(1)
    filled, _ = layer(*(dict(zip(NAMES, stack, strict=True)) for stack in (x, present)))
    torch.manual_seed(1)
    assert_close(layer(x, present[..., None])[0], torch.stack(list(filled.values())))
