"""Whether a module computes what the original does.

The probe runs on copies, so the module's hooks, gradients and attributes see nothing of it. The
copies get random weights, which show changes that weights of 0 would hide, and narrow experts.
Comparing results finds what acts on most inputs. For what acts on a few, the operations are
watched as they run, and the code is read.
"""

import contextlib
import copy
import functools
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.compat.experts import flat_list
from fusemoe_kernels.compat.swap.modes import Repeatable
from fusemoe_kernels.compat.swap.operations import Watcher
from fusemoe_kernels.compat.swap.recipes import Recipe
from fusemoe_kernels.compat.swap.report import LeftAlone
from fusemoe_kernels.compat.swap.source import check_source
from fusemoe_kernels.compat.swap.structure import listed_routers, tensors_by_key
from fusemoe_kernels.compat.swap.trials import Draw, Trial
from fusemoe_kernels.runtime.backend import use_backend
from fusemoe_kernels.runtime.private import write_counts

TOLERANCE = 1e-4  # rounding stays well below this, and GELU's tanh form is above it
PROBE_HIDDEN = 16
_OTHER_RESULTS = "it returns other values or shapes than the original"


class _Raised(LeftAlone):
    """The module's own code failed on the probe."""


def probe(module: nn.Module, recipe: Recipe) -> list[str]:
    """Raise LeftAlone unless `module` does what its original does. Returns what will change."""
    device = next(module.parameters()).device
    try:
        return _probe_on(torch.device("cpu"), module, recipe)  # where no product is done in TF32
    except _Raised:
        if device.type in ("cpu", "meta"):
            raise
        return _probe_on(device, module, recipe)  # its code may name the device


def _probe_on(device: torch.device, module: nn.Module, recipe: Recipe) -> list[str]:
    with _isolated(device):
        draw = functools.partial(_draw, torch.Generator().manual_seed(0), device)
        try:
            old, new = _miniatures(module, recipe, device, draw)
            changes, objections = [], []
            for trial in recipe.trials(old, new, draw):
                watcher = Watcher(recipe.vocabulary)
                changes += _compare(trial, old, new, watcher)
                objections.append(watcher.objection)
            if objection := next(filter(None, objections), None):
                raise LeftAlone(f"it {objection}, which the original does not")
            check_source(old, new, recipe.vocabulary)
            return changes
        except LeftAlone:
            raise
        except Exception as error:  # the user's code may raise anything
            raise _Raised(f"the probe raised {type(error).__name__}: {error}") from None


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Full precision and gradients inside, and every random state as it was afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            stack.callback(numpy_random.set_state, numpy_random.get_state())
        devices = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        # oneDNN would follow a lowered matmul precision.
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if torch.get_default_device().type != "cpu":  # as while a model is built on "meta"
            stack.enter_context(device)
        stack.enter_context(torch.enable_grad())
        stack.enter_context(use_backend("reference"))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def _draw(generator: torch.Generator, device: torch.device, *shape: int) -> Tensor:
    """Normal numbers that fade along the last axis, so that its sums stay small at any width."""
    fading = torch.arange(1, shape[-1] + 1, device="cpu").rsqrt()
    return (2 * fading * torch.randn(shape, generator=generator, device="cpu")).to(device)


def _miniatures(
    module: nn.Module, recipe: Recipe, device: torch.device, draw: Draw
) -> tuple[nn.Module, nn.Module]:
    """A copy of `module` and a stand-in, with the same random weights."""
    old = _copy(module)
    new: Any = recipe.build(module)
    with torch.device("meta"):
        for expert in flat_list(getattr(new, "experts", ())):
            first, _, second = new._blueprint.names
            hidden, inputs = getattr(expert, first).weight.shape
            outputs = getattr(expert, second).out_features
            setattr(expert, first, nn.Linear(inputs, min(hidden, PROBE_HIDDEN)))
            setattr(expert, second, nn.Linear(min(hidden, PROBE_HIDDEN), outputs))
    new.to_empty(device=device)
    for name in recipe.called:
        setattr(old, name, copy.deepcopy(getattr(new, name)))

    own, listed = tensors_by_key(old), listed_routers(old)
    for key, tensor in new.state_dict().items():
        path, _, name = key.rpartition(".")
        if key not in own:
            tensor.zero_()
        elif key in old._buffers:
            normal = torch.full_like(tensor, key == "std")
            setattr(old, key, normal if own[key].is_meta else own[key].to(normal))
        else:
            long_last = tensor.movedim(max(range(tensor.ndim), key=tensor.size), -1)
            long_last.copy_(draw(*long_last.shape) / 2)
            if key in listed:
                getattr(old, path)[int(name)] = nn.Parameter(tensor.clone())
            else:
                old.get_submodule(path)._parameters[name] = nn.Parameter(tensor.clone())
    return old, new


def _copy(module: nn.Module) -> nn.Module:
    """The module's tree without its hooks. Only the parameters are still shared."""
    clone = object.__new__(type(module))
    nn.Module.__init__(clone)
    for name, value in vars(module).items():
        if name not in vars(clone) and name != "_compiled_call_impl":
            is_data = isinstance(value, list | dict | set | Tensor)
            vars(clone)[name] = _copy_data(value) if is_data else value
    clone._parameters.update(module._parameters)
    clone._buffers.update({name: _copy_data(x) for name, x in module._buffers.items()})
    clone._modules.update({n: m if m is None else _copy(m) for n, m in module._modules.items()})
    return clone


def _copy_data(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)


def _compare(trial: Trial, old: nn.Module, new: nn.Module, watcher: Watcher) -> list[str]:
    old.train(trial.training)
    before = _attributes(old)
    try:
        found = _results(trial.old, trial.inputs, old, watcher)
    except Exception as error:
        if trial.original_may_raise and not isinstance(error, LeftAlone):
            return []
        raise
    for name, state in _attributes(old).items():
        if before.get(name) != state:
            raise LeftAlone(f"its forward records {name}, which the stand-in would not")

    differences = []
    for call, changes in trial.new.items():
        new.train(trial.training)
        expected = _results(call, trial.inputs, new, contextlib.nullcontext())
        if found["layout"] != expected["layout"]:
            raise LeftAlone(_OTHER_RESULTS)
        differences.append(_difference(found, expected))
        if differences[-1] is None:
            return changes
    mode = "training" if trial.training else "eval"
    raise LeftAlone(
        f"its maths is not the original's: {differences[0]} on a probe {trial.what}, in {mode} mode"
    )


def _attributes(module: nn.Module) -> dict[str, object]:
    """Enough about each attribute to tell that it was set, appended to or written to."""

    def state(value: Any) -> object:
        if isinstance(value, Tensor):
            return id(value), write_counts([value])
        if isinstance(value, dict):
            return [state(item) for item in value.values()]
        return len(value) if isinstance(value, list | set) else id(value)

    return {
        f"{path}.{name}".lstrip("."): state(value)
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if not name.endswith(("_hooks", "_with_kwargs", "_always_called"))  # torch's many dicts
    }


def _results(
    call: Callable[..., Any], inputs: list[Tensor], module: nn.Module, watcher: Any
) -> dict[str, Any]:
    """The outputs, and the gradients of the inputs and, by the original's keys, the parameters."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    with Repeatable(), watcher:
        result = call(*inputs)
    layout = type(result) if isinstance(result, list | tuple) else None
    outputs = list(result) if layout else [result]
    if not all(isinstance(output, Tensor) for output in outputs):
        raise LeftAlone(_OTHER_RESULTS)
    generator = torch.Generator().manual_seed(0)
    loss = sum(
        (output * torch.randn(output.shape, generator=generator, device="cpu").to(output)).sum()
        for output in outputs
    )
    parameters = {key: x for key, x in tensors_by_key(module).items() if x.requires_grad}
    grads = torch.autograd.grad(loss, [*inputs, *parameters.values()], materialize_grads=True)  # type: ignore[arg-type]
    by_key = dict(zip(parameters, grads[len(inputs) :], strict=True))
    return {
        "layout": (layout, [output.shape for output in outputs]),
        "outputs": outputs,
        "inputs": grads[: len(inputs)],
        "parameters": by_key,
    }


def _difference(found: dict[str, Any], expected: dict[str, Any]) -> str | None:
    """The first result that is off by more than rounding, in words."""
    keys = found["parameters"]
    pairs = [
        ("an output", [a], [b]) for a, b in zip(found["outputs"], expected["outputs"], strict=True)
    ]
    pairs.append(("the inputs' gradient", found["inputs"], expected["inputs"]))
    pairs.append(
        ("the parameters' gradient", list(keys.values()), [expected["parameters"][k] for k in keys])
    )
    for what, own, right in pairs:
        a, b = (torch.cat([x.detach().flatten() for x in group]) for group in (own, right))
        error = ((a - b).norm() / b.norm().clamp_min(0.1)).item()  # some are 0 but for rounding
        if not error <= TOLERANCE:
            return f"{what} is off by {error:.1e}"
    return None
