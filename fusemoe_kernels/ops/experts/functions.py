"""The public expert operations, and the checks of their arguments."""

from typing import Any

from torch import Tensor, nn

from fusemoe_kernels.ops.experts import reference
from fusemoe_kernels.ops.experts.autograd import feed_forward, linear
from fusemoe_kernels.ops.experts.operators import EXPERTS
from fusemoe_kernels.ops.experts.per_expert import (
    PerExpert,
    Summary,
    listed,
    shape_and_device,
    summary,
)
from fusemoe_kernels.ops.experts.transposed import transposed_product
from fusemoe_kernels.ops.routing.plan import RoutingPlan, check_rows, check_tokens, check_weights
from fusemoe_kernels.ops.routing.trust import check_contents
from fusemoe_kernels.runtime.autograd import autocast_dtype
from fusemoe_kernels.runtime.backend import choose_backend
from fusemoe_kernels.runtime.checks import check_choice, check_number, check_same, to_python
from fusemoe_kernels.runtime.plain import once_per_signature

ACTIVATIONS = tuple(reference.ACTIVATIONS)


def grouped_linear(
    rows: Tensor, weight: PerExpert, bias: PerExpert | None, plan: RoutingPlan
) -> Tensor:
    """Apply each expert's Linear layer to its own rows.

    Put it between `dispatch` and `combine` to build experts that `expert_ffn` does not cover. It
    keeps nothing but its inputs for the backward pass. Types, autocast, idle experts and lists of
    tensors are treated as in `expert_ffn`.

    A stack that is stored as `[E, in, out]` is read in place if it is passed as `stored.mT`. On a
    CPU, a list of weights with 2¹⁸ elements or more each gets its gradients added straight to an
    existing `.grad`, in one pass and with no memory of their own. Hooks on a weight, and
    `torch.autograd.grad`, always get the whole gradient.

    Args:
        rows: `[rows, in]`, laid out as `dispatch` leaves them, packed or padded.
        weight: `[E, out, in]`, or a list of E tensors `[out, in]` like `nn.Linear.weight`.
        bias: `[E, out]`, a list of E tensors `[out]`, or None.
        plan: What `route` returned.

    Returns:
        `[rows, out]`. An unused row is never read; its result and its gradient are 0.
    """
    _check_linear(rows, summary("weight", weight, "out, in"), summary("bias", bias, "out"), plan)
    check_contents(plan)
    layer = listed(weight), listed(bias)
    _check_dtypes("rows", rows, ("weight", "bias"), layer)
    backend = choose_backend(EXPERTS, rows)
    if backend == "reference":
        return reference.grouped_linear(rows, weight, bias, plan)
    if isinstance(weight, Tensor) and not weight.is_contiguous() and weight.mT.is_contiguous():
        out = transposed_product(rows, weight, plan, backend)
        if bias is None:
            return out
        # As the weight of an input that is always 1, the bias reaches only the rows in use.
        columns = bias[..., None] if isinstance(bias, Tensor) else [own[:, None] for own in bias]
        return out + linear(backend, rows.new_ones(rows.shape[0], 1), listed(columns), [], plan)
    return linear(backend, rows, *layer, plan)


def expert_ffn(
    x: Tensor,
    weights: Tensor,
    plan: RoutingPlan,
    w1: PerExpert,
    b1: PerExpert | None,
    w2: PerExpert,
    b2: PerExpert | None,
    *,
    activation: str = "gelu",
    dropout_p: float = 0.0,
) -> Tensor:
    """Dispatch, linear, activation, dropout, linear and combine, as one operation.

    Each of `w1`, `b1`, `w2` and `b2` may also be a list of the E experts' own tensors, such as
    `[fc.weight for fc in linears]`. Those share a shape, a dtype and a device, may be frozen or
    repeated, and are read where they lie. One that is not contiguous is copied on each call.

    `x` and the parameters share one dtype: float32, bfloat16 or float16. Sums are float32, and
    float64 runs on the reference. Under autocast they may mix those three: the result has
    autocast's dtype, each gradient has that of its own tensor, and no 16-bit copy of a parameter is
    kept. In 16 bits the pre-activations, the hidden layer and each expert's output may be rounded,
    as between PyTorch's own layers, so in float16 they must stay below 65,504.

    What takes no part affects no result, even if it holds NaN. A dropped choice adds nothing and
    its weight's gradient is 0. An idle expert's gradient is exactly 0, never None; gradients are
    dense, however few experts were active.

    The backward pass keeps the pre-activations, `[rows, rows of w1]` in the result's dtype, if D is
    above 256 on a GPU or 48 on a CPU. Narrower layers compute them again. A second derivative
    raises, unless the forward pass ran inside `use_backend("reference")`.

    Args:
        x: `[T, D]`, the tokens.
        weights: `[T, k]`, each choice's routing weight, in any float dtype.
        plan: What `route` returned for these tokens.
        w1: `[E, hidden, D]`, each expert's laid out like `nn.Linear.weight`. For `"swiglu"` it has
            `2 * hidden` rows, the gate's half first.
        b1: `[E, rows of w1]`, or None.
        w2: `[E, out, hidden]`.
        b2: `[E, out]`, or None.
        activation: `"gelu"` (the erf form), `"gelu_tanh"`, `"relu"`, `"silu"`, or `"swiglu"`, which
            is `silu(first half) * second half`.
        dropout_p: The probability of dropping a hidden unit. It always applies, so pass 0 for
            evaluation. Each choice gets its own mask, which follows `torch.manual_seed`, is
            replayed by checkpointing, and is never stored.

    Returns:
        `[T, out]`, the weighted sum of each token's experts. A token with no choice left gives 0.
    """
    dropout_p = to_python(dropout_p)
    layers: Any
    if type(w1) is type(b1) is type(w2) is type(b2) is nn.Parameter:  # as a layer calls it
        _check_ffn(x, weights, plan, w1, b1, w2, b2, activation, dropout_p)
        layers = [w1], [b1], [w2], [b2]
    else:
        first = summary("w1", w1, "out, in"), summary("b1", b1, "out")
        second = summary("w2", w2, "out, in"), summary("b2", b2, "out")
        _check_ffn(x, weights, plan, *first, *second, activation, dropout_p)
        layers = listed(w1), listed(b1), listed(w2), listed(b2)
    check_contents(plan)
    _check_dtypes("x", x, ("w1", "b1", "w2", "b2"), layers)
    backend = choose_backend(EXPERTS, x, weights)
    if backend == "reference":
        return reference.expert_ffn(
            x, weights, plan, w1, b1, w2, b2, activation=activation, dropout_p=dropout_p
        )
    return feed_forward(backend, x, weights.float(), plan, layers, activation, float(dropout_p))


@once_per_signature
def _check_linear(rows: Tensor, weight: Summary, bias: Summary | None, plan: RoutingPlan) -> None:
    check_rows("rows", rows, plan)
    _, inputs = _check_layer("weight", weight, "bias", bias, "rows", rows, plan)
    check_same("input width", "weight", inputs, "rows", rows.shape[1])


@once_per_signature
def _check_ffn(
    x: Tensor,
    weights: Tensor,
    plan: RoutingPlan,
    w1: Summary,
    b1: Summary | None,
    w2: Summary,
    b2: Summary | None,
    activation: str,
    dropout_p: float,
) -> None:
    check_tokens("x", x, plan)
    check_weights(weights, plan)
    check_choice("activation", activation, ACTIVATIONS)
    check_number("dropout_p", dropout_p, 0, 1)
    units, width = _check_layer("w1", w1, "b1", b1, "x", x, plan)
    _, hidden = _check_layer("w2", w2, "b2", b2, "x", x, plan)
    check_same("input width", "w1", width, "x", x.shape[1])
    if activation not in reference.GATED_ACTIVATIONS:
        check_same("hidden size", "w1", units, "w2", hidden)
    elif units != 2 * hidden:
        raise ValueError(
            f"with {activation}, w1 must have twice the hidden size of w2, got {units} and {hidden}"
        )


def _check_layer(
    name: str,
    weight: Summary,
    bias_name: str,
    bias: Summary | None,
    input_name: str,
    x: Tensor,
    plan: RoutingPlan,
) -> tuple[int, ...]:
    """Returns the layer's [out, in]."""
    shape, device = shape_and_device(name, weight, "out, in")
    check_same("number of experts", name, shape[0], "plan", plan.counts.shape[0])
    check_same("device", name, device, input_name, x.device)
    if bias is not None:
        bias_shape, device = shape_and_device(bias_name, bias, "out")
        check_same("leading shape [E, out]", bias_name, bias_shape, name, shape[:2])
        check_same("device", bias_name, device, input_name, x.device)
    return shape[1:]


def _check_dtypes(
    input_name: str, x: Tensor, names: tuple[str, ...], parameters: tuple[list[Tensor], ...]
) -> None:
    """Apart from the other checks, since autocast decides what goes together."""
    dtype = x.dtype
    for i, own in enumerate(parameters):
        if own and own[0].dtype != dtype and autocast_dtype(own[0]) != autocast_dtype(x):
            check_same("dtype", names[i], own[0].dtype, input_name, dtype)
