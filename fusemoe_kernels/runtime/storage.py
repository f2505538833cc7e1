"""Tensors whose storage was freed or shrunk under them, as offloading and sharding do."""

from torch import Tensor


def check_storage(name: str, value: object) -> None:
    """Each tensor in `value`, which may be a tuple or a list, has memory for all its elements."""
    if isinstance(value, tuple | list):
        for item in value:
            check_storage(name, item)
    elif isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
        # A subclass with its own dispatch, such as DTensor, keeps its data elsewhere.
        held, needed = _bytes(value)
        if held < needed:
            raise RuntimeError(
                f"{name} needs {needed} bytes for the shape {list(value.shape)}, but its storage "
                f"has {held}: it was freed or resized, so bring it back before this call"
            )


def _bytes(tensor: Tensor) -> tuple[int, int]:
    """What the storage holds, and what the tensor reaches of it."""
    try:
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        last = int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in axes)
        needed = (last + 1) * tensor.element_size() if tensor.numel() > 0 else 0
        return tensor.untyped_storage().nbytes(), needed
    except RuntimeError:  # sparse and nested tensors, and those of torch.func, have no one storage
        return 0, 0
