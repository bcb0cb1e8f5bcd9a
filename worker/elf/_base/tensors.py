"""A tensor's memory, as it can be sent, saved or checksummed."""

import torch


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is elements in memory, with a shape and strides, and nothing more."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # such as a DTensor
    return tensor.layout == torch.strided and not (
        tensor.is_quantized or tensor.is_meta or tensor.is_nested or is_wrapper
    )


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` itself if its elements fill one stretch of memory in some order, else a copy of which that holds."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_contiguous():
        return tensor
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor if tensor.permute(order).is_contiguous() else tensor.contiguous()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a dense tensor's memory."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
