"""One training step: loss, gradients, clipping, AdamW and a running average of the weights."""

import copy
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.data.batching import Batch
from fusemoe_kernels.nn.training import parameter_groups
from fusemoe_kernels.ops.experts.operators import EXPERTS
from fusemoe_kernels.runtime.backend import explain_backend
from fusemoe_kernels.runtime.checks import check_same
from fusemoe_kernels.runtime.private import optional
from fusemoe_kernels.training.recipe import Recipe

ALIGNMENT = 16  # elements, so that each parameter starts on a cache line as a fresh tensor would
GRAPH_WARMUP_STEPS = 3

_copy_all = optional("_foreach_copy_") or (
    lambda *lists: list(map(Tensor.copy_, *lists, strict=True))
)


Loss = Callable[[Tensor, Tensor], Tensor]


def binary_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits.squeeze(1), labels)


class TrainingStep:
    """`step(inputs, labels)` trains a model on one batch.

    The model's parameters move into one flat buffer. Clipping, AdamW and the average then cost a
    few calls in all, where they would cost a few for each parameter.

    Args:
        model: Returns `(outputs [B, O], aux_loss)`, as `FuseMoE` does.
        recipe: Gives the optimiser's settings.
        loss: From outputs and labels to their mean loss. By default, the cross-entropy of one
            logit with labels [B] of 0 and 1.
    """

    def __init__(self, model: nn.Module, recipe: Recipe, loss: Loss = binary_loss) -> None:
        self.model, self.recipe, self.loss = model.train(), recipe, loss
        groups = [group for group in parameter_groups(model, recipe.lr) if group["params"]]
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        sizes = [sum(map(_padded_size, group["params"])) for group in groups]
        self._weights, self._grad, self._average = self._parameters[0].new_zeros(3, sum(sizes))
        self._grads = _views(self._grad, self._parameters)
        for parameter, view in zip(
            self._parameters, _views(self._weights, self._parameters), strict=True
        ):
            parameter.data = view.copy_(parameter.detach())
        self._by_group = self._weights.split(sizes)
        for group, weights, grad in zip(
            groups, self._by_group, self._grad.split(sizes), strict=True
        ):
            weights.grad = grad
            group["params"] = [weights]
        self.optimizer = torch.optim.AdamW(
            groups, weight_decay=recipe.weight_decay, fused=True, capturable=self._weights.is_cuda
        )

    def __call__(self, inputs: Batch, labels: Tensor) -> Tensor:
        """Take a step, and return the loss without waiting for the device.

        Args:
            inputs: The model's input.
            labels: As `loss` takes them.
        """
        return self._step([(inputs, labels)])

    def in_parts(self, parts: Sequence[tuple[Batch, Tensor]]) -> Tensor:
        """Take one step on a batch that comes in parts, and return its loss.

        Args:
            parts: Each is (inputs, labels). Only one part's activations are kept at a time.
        """
        return self._step(parts)

    def _step(self, parts: Sequence[tuple[Batch, Tensor]]) -> Tensor:
        if self._parameters[0].data_ptr() != self._weights.data_ptr():
            raise RuntimeError(
                "the model's parameters were moved, cast or given to another step, so this step "
                "would not train them; make a new one"
            )
        if len(parts) == 1:
            loss = self._backward(*parts[0])
        else:
            size, grad = sum(len(labels) for _, labels in parts), torch.zeros_like(self._grad)
            loss = grad.new_zeros(())
            for inputs, labels in parts:
                loss.add_(self._backward(inputs, labels), alpha=len(labels) / size)
                grad.add_(self._grad, alpha=len(labels) / size)
            self._grad.copy_(grad)
        nn.utils.clip_grad_norm_(self._by_group, self.recipe.max_grad_norm)
        self.optimizer.step()
        # torch's AveragedModel walks both models' parameters, and takes 15 times as long.
        self._average.lerp_(self._weights, 1 - self.recipe.average_decay)
        return loss

    def averaged_model(self) -> nn.Module:
        """A copy of the model in eval mode, with the running average of its weights."""
        if not self.optimizer.state:
            raise ValueError("there is no average before the first step")
        steps = int(next(iter(self.optimizer.state.values()))["step"])
        average = self._average / (1 - self.recipe.average_decay**steps)  # it started from 0
        averaged = {
            id(parameter): nn.Parameter(view.clone())
            for parameter, view in zip(
                self._parameters, _views(average, self._parameters), strict=True
            )
        }
        return copy.deepcopy(self.model, averaged).eval()

    def _backward(self, inputs: Batch, labels: Tensor) -> Tensor:
        """The loss. Its gradient goes to the flat buffer."""
        outputs, aux_loss = self.model(inputs)
        loss = self.loss(outputs, labels) + aux_loss
        _copy_all(self._grads, torch.autograd.grad(loss, self._parameters))
        return loss.detach()


class GraphedStep(TrainingStep):
    """`TrainingStep`, with its arguments, replayed from a CUDA graph.

    Every batch must have the first one's shapes. One in several parts may have any, and is not
    replayed.
    """

    def __init__(self, model: nn.Module, recipe: Recipe, loss: Loss = binary_loss) -> None:
        backend, reason = explain_backend(EXPERTS, next(model.parameters()).device)
        if backend == "reference":
            raise ValueError(
                "a CUDA graph needs the experts' kernels, since their reference waits for the "
                f"device and cannot be captured: {reason}"
            )
        super().__init__(model, recipe, loss)
        self._graph, self._stream, self._calls = torch.cuda.CUDAGraph(), torch.cuda.Stream(), 0

    def _step(self, parts: Sequence[tuple[Batch, Tensor]]) -> Tensor:
        if len(parts) > 1:
            return super()._step(parts)
        [(inputs, labels)] = parts
        if self._calls == 0:
            self._batch = copy.deepcopy((inputs, labels))
        captured, given = _tensors(*self._batch), _tensors(inputs, labels)
        check_same("shapes", "the batch", _shapes(given), "the first one", _shapes(captured))
        _copy_all(list(captured.values()), [given[key] for key in captured])
        self._calls += 1
        if self._calls <= GRAPH_WARMUP_STEPS:
            # Kernels compile and AdamW makes its state here, on the stream of the capture.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._loss = super()._step([self._batch])
            torch.cuda.current_stream().wait_stream(self._stream)
            return self._loss.clone()
        if self._calls == GRAPH_WARMUP_STEPS + 1:
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._loss = super()._step([self._batch])
        self._graph.replay()
        return self._loss.clone()


def _tensors(inputs: Batch, labels: Tensor) -> dict[str, Tensor]:
    parts = {f"{name}[{i}]": x for name, entry in inputs.items() for i, x in enumerate(entry)}
    return parts | {"labels": labels}


def _shapes(tensors: dict[str, Tensor]) -> dict[str, list[int]]:
    return {key: list(tensor.shape) for key, tensor in tensors.items()}


def _padded_size(parameter: Tensor) -> int:
    return -(-parameter.numel() // ALIGNMENT) * ALIGNMENT


def _views(flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Each parameter's place in a flat buffer."""
    parts = flat.split([_padded_size(parameter) for parameter in parameters])
    return [
        part[: parameter.numel()].view(parameter.shape)
        for part, parameter in zip(parts, parameters, strict=True)
    ]
