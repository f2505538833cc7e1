"""`fusemoe-kernels check`: which backend serves each operation, and whether it is right."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import TOLERANCES, Comparison, compare
from fusemoe_kernels.ops.attention.embedding import embed_series
from fusemoe_kernels.ops.attention.operators import ATTENTION
from fusemoe_kernels.ops.attention.reference import observed_cells, score_scale
from fusemoe_kernels.ops.experts.operators import EXPERTS
from fusemoe_kernels.ops.gate.operators import GATE
from fusemoe_kernels.ops.mixer.functions import mix_tokens
from fusemoe_kernels.ops.mixer.operators import MIXER
from fusemoe_kernels.ops.routing.operators import ROUTING
from fusemoe_kernels.runtime.availability import native_module
from fusemoe_kernels.runtime.backend import explain_backend

OPERATIONS = {
    ATTENTION: "mtand_attention",
    GATE: "topk_gate, topk_select, balance_loss",
    ROUTING: "route, dispatch, combine, combine_log_mixture",
    EXPERTS: "expert_ffn, grouped_linear",
    MIXER: "FuseMoE's mixer",
}
NUM_TOKENS, WIDTH, NUM_EXPERTS, TOP_K = 70, 37, 6, 2
F32, F16, BF16 = TOLERANCES


class Probe(NamedTuple):
    name: str
    function: Callable[..., Any]
    inputs: dict[str, Any]
    # Where each case costs compiles, only these dtypes are taken by default. Between them, the
    # cases still run every family in every dtype, and every kernel of a training step.
    quick: tuple[torch.dtype, ...] = tuple(TOLERANCES)
    first_terms: Callable[..., Any] | None = None  # as `compare` takes it


def run(device: str | None = None, everything: bool = False) -> int:
    """Print the report for one device, or for the CPU and any GPU. Returns the exit status.

    `everything` takes every case in every dtype, also where that means many more compiles.
    """
    names = [device] if device else ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
    failures = 0
    for name in names:
        chosen = torch.empty(0, device=name).device
        _print_backends(chosen)
        failures += _print_errors(chosen, everything)
    print(
        f"{failures} results DIFFER from the reference."
        if failures
        else "All results match the reference."
    )
    return int(failures > 0)


def _print_backends(device: torch.device) -> None:
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"Backends on {hardware}, with torch {torch.__version__}")
    for family, operations in OPERATIONS.items():
        backend, reason = explain_backend(family, device)
        if backend == "native" and device.type == "cpu":
            native = native_module()
            threads = torch.get_num_threads() if native.threaded else "no OpenMP, so 1"
            reason += f" ({native.instruction_set()}, threads: {threads})"
        print(f"  {operations:47}{backend:11}{reason}")


def _print_errors(device: torch.device, everything: bool) -> int:
    print("\nWorst relative error of the outputs and gradients, against float64")
    print(_table_row("", [str(dtype).removeprefix("torch.") for dtype in TOLERANCES]))
    print(_table_row("tolerance", [f"{tolerance:.0e}" for tolerance in TOLERANCES.values()]))
    compiles = explain_backend(EXPERTS, device)[0] == "triton"
    rows = list(zip(*(probes(dtype, device) for dtype in TOLERANCES), strict=True))
    dtypes = [row[0].quick if compiles and not everything else tuple(TOLERANCES) for row in rows]
    failures = 0
    with tqdm(total=sum(map(len, dtypes)), unit="case", leave=False, disable=not compiles) as bar:
        for row, taken in zip(rows, dtypes, strict=True):
            bar.set_description(f"Compiling {row[0].name}")
            cells = dict.fromkeys(TOLERANCES, "-")
            for dtype, probe in zip(TOLERANCES, row, strict=True):
                if dtype in taken:
                    found = worst(probe)
                    verdict = "ok" if found.passed else f"FAIL {found.name}"
                    cells[dtype] = f"{found.error:.1e} {verdict}"
                    failures += not found.passed
                    bar.update()
            bar.write(_table_row(row[0].name, list(cells.values())))
    if compiles and not everything:
        print("  (- is left out to save compiles; --all takes those too)")
    print()
    return failures


def _table_row(name: str, cells: list[str]) -> str:
    return f"  {name:34}" + "  ".join(cell.ljust(11) for cell in cells).rstrip()


def worst(probe: Probe) -> Comparison:
    results = compare(probe.function, probe.inputs, probe.first_terms)
    return max(results, key=lambda row: row.error / row.tolerance)


def probes(dtype: torch.dtype, device: torch.device) -> Iterator[Probe]:
    """The cases, with the same inputs on every call."""
    generator = torch.Generator()

    def normal(*shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=generator)).to(device, dtype).requires_grad_()

    groups = [_attention, _embedding, _gate, _routing, _experts]
    # Elsewhere these are several operations, with roundings in between that no tolerance covers.
    for cases, family in ((_encoder, ATTENTION), (_mixer, MIXER)):
        if explain_backend(family, device)[0] == "native":
            groups.append(cases)
    for cases in groups:
        generator.manual_seed(0)  # so that a new case changes no other group's inputs
        yield from cases(normal)


def _attention(normal: Callable[..., Tensor]) -> Iterator[Probe]:
    inputs = {"query": normal(1, 2, 19, 8), "key": normal(3, 2, 45, 8), "value": normal(3, 45, 21)}
    inputs["mask"] = normal(3, 45, 21) > 1.5
    yield Probe("mtand_attention", fk.mtand_attention, inputs, (F32,))
    yield Probe("mtand_attention, dropout", fk.mtand_attention, inputs | {"dropout_p": 0.2}, (F16,))
    steps = {"mask": inputs["mask"][..., 0], "empty": "mean"}
    yield Probe("mtand_attention, a mask of steps", fk.mtand_attention, inputs | steps, ())
    apart = inputs | {"scale": 8.0}
    yield Probe(
        "mtand_attention, far-apart scores",
        fk.mtand_attention,
        apart,
        (F32,),
        with_constant_denominators,
    )
    long = {"query": normal(1, 1, 9, 8), "key": normal(1, 1, 1030, 8), "value": normal(1, 1030, 5)}
    long["mask"] = normal(1, 1030, 5) > 1.5
    yield Probe("mtand_attention, one long series", fk.mtand_attention, long, ())
    large = {
        "query": normal(1, 1, 70, 128),
        "key": normal(2, 1, 90, 128),
        "value": normal(2, 90, 82),
    }
    yield Probe(
        "mtand_attention, large tiles",
        fk.mtand_attention,
        large | {"mask": normal(2, 90, 82) > 1},
        (F32, BF16),
    )


def with_constant_denominators(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    """Attention's output in float64, but each softmax's denominator has no gradient."""
    out = fk.reference.mtand_attention(query, key, value, mask, **options)
    seen = observed_cells(mask, value)[:, None, None]
    scores = (query @ key.mT * score_scale(options.get("scale"), query))[..., None]
    log_sums = torch.where(seen, scores, -1e300).logsumexp(3).transpose(1, 2).clamp_min(-1e300)
    return out * (log_sums - log_sums.detach()).exp()


def _embedding(normal: Callable[..., Tensor]) -> Iterator[Probe]:
    times = {"times": normal(3, 45).detach().float(), "query_times": normal(1, 9).detach().float()}
    sinusoids = {"frequencies": normal(16).float(), "phases": normal(16).float(), "counts": True}
    series = {"value": normal(3, 45, 5).detach(), "mask": normal(3, 45, 5) > 0.5}
    yield Probe("time embedding", embed_series, times | sinusoids | series, (F32,))


def _encoder(normal: Callable[..., Tensor]) -> Iterator[Probe]:
    sizes: dict[str, Any] = {"embed_time": 16, "num_heads": 2, "num_queries": 9, "counts": True}
    layer = fk.nn.MultiTimeAttention(5, WIDTH, **sizes, device="meta")
    weights = {name: normal(*x.shape, scale=0.4) for name, x in layer.named_parameters()}

    def encode(values: Tensor, times: Tensor, mask: Tensor, **weights: Tensor) -> Tensor:
        return torch.func.functional_call(layer, weights, (values, times, mask))

    series = {"values": normal(3, 45, 5), "times": normal(3, 45).detach()}
    yield Probe("MultiTimeAttention", encode, series | {"mask": normal(3, 45, 5) > 0.5} | weights)


def _gate(normal: Callable[..., Tensor]) -> Iterator[Probe]:
    inputs = {
        "x": normal(NUM_TOKENS, WIDTH, scale=0.3),
        "centroids": normal(NUM_EXPERTS, WIDTH, scale=0.3),
    }
    quick = {"laplace": (F32, BF16), "laplace_l1": (F32,), "gaussian": (F16,), "softmax": ()}
    for kind, dtypes in quick.items():
        yield Probe(f"topk_gate, {kind}", fk.topk_gate, inputs | {"k": TOP_K, "kind": kind}, dtypes)
    wide = {"x": normal(5, 2100, scale=0.1), "centroids": normal(40, 2100, scale=0.1), "k": TOP_K}
    yield Probe("topk_gate, wide rows", fk.topk_gate, wide, ())
    yield Probe("topk_gate, many dot products", fk.topk_gate, wide | {"kind": "softmax"}, ())
    rule = {"k": TOP_K, "score": "sigmoid", "scale": 2.5, "expert_groups": 2, "top_groups": 1}
    bias = {"selection_bias": normal(NUM_EXPERTS, scale=0.05).detach()}
    deepseek = inputs | rule | bias | {"kind": "softmax"}
    yield Probe("topk_gate, sigmoid, bias, groups", fk.topk_gate, deepseek, (BF16,))

    def balance(logits: Tensor) -> Tensor:
        return fk.balance_loss(fk.topk_select(logits, TOP_K))

    logits = {"logits": normal(NUM_TOKENS, NUM_EXPERTS)}
    yield Probe("topk_select", fk.topk_select, logits | {"k": TOP_K}, (F32,))
    yield Probe("balance_loss", balance, logits, (F32,))
    uneven = normal(1100, 64) + normal(64)
    yield Probe("balance_loss, many tokens", balance, {"logits": uneven}, ())


def _routing(normal: Callable[..., Tensor]) -> Iterator[Probe]:
    # The last expert is idle, and the capacity drops some choices and reroutes others.
    ranked, priority = normal(NUM_TOKENS, NUM_EXPERTS - 1).argsort(-1), normal(NUM_TOKENS).detach()
    options: dict[str, Any] = {"capacity": 26, "fallback": ranked[:, TOP_K:-2]}
    plan = fk.reference.route(ranked[:, :TOP_K], NUM_EXPERTS, **options)

    def route(priority: Tensor) -> Tensor:
        fields = fk.route(ranked[:, :TOP_K], NUM_EXPERTS, priority=priority, **options)
        return torch.cat([field.flatten() for field in fields]).float()

    yield Probe("route", route, {"priority": priority.float()})
    yield Probe("dispatch", fk.dispatch, {"x": normal(NUM_TOKENS, WIDTH), "plan": plan})
    weights = normal(NUM_TOKENS, TOP_K).float().softmax(-1)
    mixing = {"y": normal(plan.num_rows, WIDTH), "weights": weights, "plan": plan}
    yield Probe("combine", fk.combine, mixing)
    yield Probe("combine_log_mixture", fk.combine_log_mixture, mixing)


def _experts(normal: Callable[..., Tensor]) -> Iterator[Probe]:
    """These sizes each take other kernels or tiles on a GPU."""
    stacked = functools.partial(normal, NUM_EXPERTS, scale=0.2)
    for name, tokens, width, hidden, dropout_p, quick in [
        ("odd sizes, dropout", 200, WIDTH, 41, 0.2, (F32, F16)),
        ("few rows", 5, 264, 136, 0.0, (BF16,)),
        ("long rows", 5, 2112, 24, 0.0, ()),
        ("narrow", 600, 128, 128, 0.0, (BF16,)),
        ("widest narrow", 600, 256, 128, 0.0, ()),
        ("wide", 300, 264, 136, 0.0, (F32, BF16)),
    ]:
        indices = normal(tokens, NUM_EXPERTS - 1).argsort(-1)[:, :TOP_K]
        plan = fk.reference.route(indices, NUM_EXPERTS)
        routed = {
            "x": normal(tokens, width),
            "weights": normal(tokens, TOP_K).float(),
            "plan": plan,
        }
        up = {"w1": stacked(hidden, width), "b1": stacked(hidden)}
        down = {"w2": stacked(width, hidden), "b2": stacked(width), "dropout_p": dropout_p}
        yield Probe(f"expert_ffn, {name}", fk.expert_ffn, routed | up | down, quick)

    def ffn_of_lists(w1: Tensor, w2: Tensor, **others: Any) -> Tensor:
        return fk.expert_ffn(w1=[w.clone() for w in w1], w2=[w.clone() for w in w2], **others)

    yield Probe("expert_ffn, separate weights", ffn_of_lists, routed | up | down, ())
    linear = {"rows": normal(plan.num_rows, hidden), "weight": down["w2"], "bias": down["b2"]}
    yield Probe("grouped_linear", fk.grouped_linear, linear | {"plan": plan}, (BF16,))


def _mixer(normal: Callable[..., Tensor]) -> Iterator[Probe]:
    def mix(**inputs: Any) -> Tensor:
        return torch.cat(mix_tokens(**inputs))

    inputs = {"x": normal(2, 7, 9, WIDTH), "weight": normal(1, 14, 14, scale=0.3)}
    norms = {
        name: normal(WIDTH)
        for name in ("before_scale", "before_shift", "after_scale", "after_shift")
    }
    yield Probe("mixer", mix, inputs | norms)
