"""Gives the engine access to PyTorch's CUDA streams."""

import torch


def get_current_stream(gpu_index: int) -> int:
    """Returns the cudaStream_t, or the default stream if PyTorch has not initialized CUDA."""
    is_initialized: bool = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return torch._C._cuda_getCurrentRawStream(gpu_index) if is_initialized else 0


def wait_for_stream(gpu_index: int, handle: int) -> None:
    """Makes the current stream wait for the work queued on the cudaStream_t `handle`."""
    other_stream = torch.cuda.get_stream_from_external(handle, gpu_index)
    torch.cuda.current_stream(gpu_index).wait_stream(other_stream)
