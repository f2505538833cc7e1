"""Train FuseMoE with data and expert parallelism together, and resume on any number of ranks.

    torchrun --standalone --nproc-per-node 4 examples/expert_parallel.py --expert-ranks 2

Each rank takes a GPU where there are enough, and the CPU otherwise.
"""

import argparse
import os
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import fusemoe_kernels as fk

CHANNELS = {"vitals": 4, "labs": 3}


def random_batch(size, device):
    """Irregular series. The label says whether the first vital sign runs high."""
    labels = torch.rand(size, device=device) < 0.5
    inputs = {}
    for name, channels in CHANNELS.items():
        values = torch.randn(size, 12, channels, device=device)
        inputs[name] = (values, torch.rand(size, 12, device=device), torch.rand_like(values) < 0.6)
    inputs["vitals"][0][..., 0] += 2 * labels[:, None] - 1
    return inputs, labels.float()


def training_state(model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def save_checkpoint(state, folder):
    """Into a new folder: dcp overwrites in place, so a failed save would destroy the last one."""
    name = [f"step-{state['step']:09}-{uuid.uuid4().hex[:8]}"]
    dist.broadcast_object_list(name)
    dcp.save(state, checkpoint_id=folder / name[0])


def last_checkpoint(folder):
    """The furthest one that is whole, or None. dcp writes .metadata after all else."""
    whole = [*folder.glob(".metadata"), *sorted(folder.glob("step-*/.metadata"))]
    found = [whole[-1].parent if whole else None]
    dist.broadcast_object_list(found)  # another run may finish while the ranks look
    return found[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--expert-ranks", type=int, help="ranks that share one set of experts")
    parser.add_argument("--steps", type=int, default=40, help="steps to take in this run")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and to save to")
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this script with torchrun")
    ranks = int(os.environ["WORLD_SIZE"])
    expert_ranks = ranks if options.expert_ranks is None else options.expert_ranks
    if expert_ranks < 1 or ranks % expert_ranks:
        parser.error(f"--expert-ranks must divide the {ranks} ranks, got {expert_ranks}")

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    shape = (ranks // expert_ranks, expert_ranks)
    mesh = init_device_mesh(device, shape, mesh_dim_names=("dp", "ep"))

    torch.manual_seed(0)
    model = fk.nn.FuseMoE(
        CHANNELS, 1, width=32, embed_time=16, num_heads=1, num_queries=8, device=device
    )
    fk.distributed.expert_parallel(model, mesh["ep"])
    replicated = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    state = training_state(model, optimizer, 0)
    if options.checkpoint and (resumed := last_checkpoint(options.checkpoint)):
        dcp.load(state, checkpoint_id=resumed)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    first, last = state["step"] + 1, state["step"] + options.steps
    for step in range(first, last + 1):
        torch.manual_seed(step * ranks + dist.get_rank())  # each rank has its own batch
        inputs, labels = random_batch(32, device)
        outputs, aux_loss = replicated(inputs)
        loss = F.binary_cross_entropy_with_logits(outputs[:, 0], labels)
        optimizer.zero_grad()
        (loss + aux_loss).backward()
        fk.distributed.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if dist.get_rank() == 0 and (step in (first, last) or step % 10 == 0):
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    if options.checkpoint:
        save_checkpoint(training_state(model, optimizer, last), options.checkpoint)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
