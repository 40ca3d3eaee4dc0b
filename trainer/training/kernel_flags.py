"""torch's process-wide switches for its kernels. Each is put back once the work is done."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from trainer.errors import ConfigError

CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_HAS_NO_DETERMINISTIC_KERNEL = re.compile(r"(.+) does not have a deterministic implementation")


@contextmanager
def kernel_flags(deterministic: bool) -> Iterator[None]:
    """Encloses all that a command computes."""
    with ExitStack() as undo:
        # cuDNN's attention makes a plan for each new shape, and micro-batches vary in shape.
        cuda = torch.backends.cuda
        undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
        cuda.enable_cudnn_sdp(False)
        if deterministic:
            undo.enter_context(_only_deterministic_kernels())
        yield


@contextmanager
def _only_deterministic_kernels() -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    timed_convolutions = torch.backends.cudnn.benchmark
    had_workspace = CUBLAS_WORKSPACE in os.environ
    # With warn_only, fused attention would keep its faster backward pass.
    torch.use_deterministic_algorithms(True, warn_only=False)
    torch.backends.cudnn.benchmark = False  # Timings would pick the kernel.
    os.environ.setdefault(CUBLAS_WORKSPACE, ":4096:8")
    try:
        yield
    except RuntimeError as error:
        if not (found := _HAS_NO_DETERMINISTIC_KERNEL.match(str(error))):
            raise
        raise ConfigError(
            f"deterministic=true cannot hold: torch has no deterministic kernel for {found[1]}. "
            "Replace that operation in the model or the loss, or use deterministic=false."
        ) from error
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        torch.backends.cudnn.benchmark = timed_convolutions
        if not had_workspace:
            os.environ.pop(CUBLAS_WORKSPACE, None)


@contextmanager
def tf32_products() -> Iterator[None]:
    """Lets CUDA round the factors of fp32 matrix products to 10 bits of mantissa."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if before == "tf32":
        yield
        return
    # This older switch sets the newer one too. With that alone, code that reads the older raises.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = before
