"""A torch that lacks the private names that the package reads gives the same results."""

import subprocess
import sys

import torch

HIDE = """
import sys
import torch

hidden = [
    (torch._C, "_dispatch_tls_local_include_set"),
    (torch._C, "DispatchKeySet"),
    (torch._C, "_cuda_getCurrentRawStream"),
    (torch._C, "_are_functorch_transforms_active"),
    (torch._C, "_current_graph_task_id"),
    (torch._C._dynamo.guards, "_empty_strided_cpu"),
    (torch, "_assert_async"),
    (torch.autograd, "_profiler_enabled"),
    (torch.nn.modules.module, "_global_forward_hooks"),
]
kept = [(owner, name, getattr(owner, name)) for owner, name in hidden if hasattr(owner, name)]
for owner, name, _ in kept:
    delattr(owner, name)
import fusemoe_kernels as fk
for owner, name, value in kept:  # torch itself needs some of them
    setattr(owner, name, value)

from fusemoe_kernels.runtime import kernel_op

ran, launch = set(), kernel_op.launch
kernel_op.launch = lambda *arguments: (ran.add(arguments[1]), launch(*arguments))
"""
RUN = """
import torch
from torch.autograd import forward_ad
import fusemoe_kernels as fk

torch.manual_seed(0)
model = fk.nn.FuseMoE({"a": 2}, 1, width=8, num_queries=3, gate="kmeans")
inputs = {"a": (torch.randn(3, 4, 2), torch.rand(3, 4), None)}
x, centroids = torch.randn(2, 3, 4)


def results():
    output = model(inputs)[0]
    logits = lambda x: fk.topk_gate(x, centroids, 1).logits
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(logits(forward_ad.make_dual(x, centroids))).tangent
    gradients = torch.autograd.grad(output.sum(), list(model.parameters()))
    return output, gradients, tangent, torch.func.vmap(logits)(x)


found = results()
"""
SAVE = """
assert ran >= {"attend", "gate_forward", "plan_routes", "ffn_backward"}, ran
torch.save(found, sys.argv[1])
"""


def test_the_package_imports_and_runs_without_them(tmp_path):
    subprocess.run([sys.executable, "-c", HIDE + RUN + SAVE, tmp_path / "found.pt"], check=True)
    with_them = {}
    # Where hooks cannot be seen, every submodule is called, as it is under a hook.
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        exec(RUN, with_them)
    torch.testing.assert_close(
        torch.load(tmp_path / "found.pt"), with_them["found"], rtol=0, atol=0
    )
