import math

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import fusemoe_kernels as fk
from benchmarks import baselines
from benchmarks.case import Case, Contender, eager_and_compiled, size_of
from fusemoe_kernels.accuracy import TOLERANCES, relative_error

JUDGED = 2  # samples that are compared with float64
MOST_STORED_SCORES = 5e8  # the published form keeps several tensors of this many elements


def attention(shape, dtype, device):
    q, k, v, mask = inputs = baselines.attention_inputs(shape, dtype, device)
    leaves = (q, k)
    rivals = eager_and_compiled(
        "two matmuls", baselines.attention_two_matmuls, *inputs, leaves=leaves
    )
    if can_store_scores(shape):
        rivals.insert(
            0, Contender("published", lambda: baselines.attention_as_published(*inputs), leaves)
        )
    if device == "cpu":
        flash = SDPBackend.FLASH_ATTENTION
        rivals.append(Contender("sdpa", lambda: baselines.attention_sdpa(*inputs, flash), leaves))
    else:
        blocks = baselines.padding_blocks(mask, q.shape[2])
        rivals += eager_and_compiled("sdpa", baselines.attention_sdpa, *inputs, leaves=leaves)
        if v.shape[2] <= 128:  # flex's widest head
            flex = baselines.attention_flex
            rivals += eager_and_compiled("flex", flex, *inputs, blocks, leaves=leaves, eager=False)
    ours = Contender("fused", lambda: fk.mtand_attention(*inputs), leaves)
    rivals = distrust_ratios(rivals, dtype)
    return Case(ours, rivals, *_least_work(*inputs))


def attention_with_dropout(shape, dtype, device):
    """Only the published form can drop each channel's weights apart."""
    inputs = baselines.attention_inputs(shape, dtype, device)
    leaves = inputs[:2]
    ours = Contender("fused", lambda: fk.mtand_attention(*inputs, dropout_p=0.1), leaves)
    rivals = eager_and_compiled(
        "published", _published_with_dropout, *inputs, leaves=leaves, exact=False
    )

    def verify():
        """The reference drops the same weights, as far as it is given the same first samples."""
        q, k = (x.detach().double().requires_grad_() for x in leaves)
        first = k[:JUDGED], inputs[2][:JUDGED].double(), inputs[3][:JUDGED]
        assert_accurate(
            ours, lambda: fk.reference.mtand_attention(q, *first, dropout_p=0.1), (q, k)
        )

    return Case(ours, rivals, *_least_work(*inputs), verify=verify)


def assert_accurate(ours, exact, exact_leaves, first_terms=None):
    """Our whole call against `exact`, which gives its first JUDGED samples in float64.

    `first_terms` is as in fusemoe_kernels.accuracy.compare.
    """

    def results(forward, leaves):
        torch.manual_seed(0)
        out = forward()[:JUDGED]
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
        return out, *torch.autograd.grad(out, leaves, grad.to(out))

    found, expected = results(ours.forward, ours.leaves), results(exact, exact_leaves)
    terms = results(first_terms, exact_leaves) if first_terms else expected
    errors = [relative_error(*each) for each in zip(found, expected, terms, strict=True)]
    assert max(errors) <= TOLERANCES[found[0].dtype], errors


def can_store_scores(shape):
    return math.prod(shape[:4]) * shape[5] <= MOST_STORED_SCORES


def distrust_ratios(rivals, dtype):
    """In float16 the floor on a ratio's divisor is 0, so an empty channel gives NaN."""
    trusted = dtype != torch.float16
    return [r._replace(exact=r.exact and (trusted or r.name == "published")) for r in rivals]


def _published_with_dropout(q, k, v, mask):
    scores = torch.where(mask[:, None, None], (q @ k.mT / math.sqrt(q.shape[-1]))[..., None], -1e4)
    return (F.dropout(scores.softmax(-2), 0.1) * v[:, None, None]).sum(-2).transpose(1, 2)


def _least_work(q, k, v, mask):
    """Padding and unobserved cells need no arithmetic."""
    _, heads, queries, head_dim = q.shape
    scores = 2 * heads * queries * head_dim * mask.any(-1).sum().item()
    sums = 4 * heads * queries * mask.sum().item()
    output = len(v) * queries * heads * v.shape[2] * v.element_size()
    forward = size_of(q, mask) + size_of(k, v) * mask.any(-1).float().mean().item() + output
    return (scores + sums, 3 * scores + 2 * sums), (forward, 2 * forward + size_of(k))
