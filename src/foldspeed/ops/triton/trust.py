"""The check that an op must pass on a card before `auto` takes it: Triton compiles anew for each, and can be wrong."""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch

from foldspeed.errors import is_out_of_memory
from foldspeed.ops.comparison import misses, relative_errors
from foldspeed.ops.triton import cards
from foldspeed.ops.triton.findings import findings


@functools.cache
def doubt(op: str, device: torch.device, dtype: torch.dtype, training: bool, is_tf32: bool) -> str:
    """Why the op cannot be trusted, or "". A result is remembered; an error, which the user may mend, is not."""
    card = cards.card(device)
    assert isinstance(card, cards.Card)
    known, key = findings(card), f"{op} {'tf32' if is_tf32 else dtype} {'training' if training else 'forward'}"
    if key not in known.checks:
        try:
            # Autocast, no_grad, a checkpoint's hooks and a tracer's modes all belong to the thread that set them.
            with ThreadPoolExecutor(1) as thread:
                known.checks[key] = thread.submit(_miss, op, device, dtype, training).result()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"it does not run ({summary(error)})"
        known.save()
    return known.checks[key]


def summary(error: BaseException) -> str:
    """One line. Triton's errors begin with the kernel's source, and end with the cause."""
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    return f"{type(error).__name__}: {lines[-1 if type(error).__module__.startswith('triton') else 0][:200]}"


def _miss(op: str, device: torch.device, dtype: torch.dtype, training: bool) -> str:
    from foldspeed.ops.cases import Case, Shape  # Here, as a case goes through the dispatch that has called this.

    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    # AlphaFold's widths, and more than one tile each way.
    case = Case(op, Shape(3, 70, width=128, heads=4, head_width=32, residual=True), device=device)
    with torch.autograd.set_multithreading_enabled(False):  # The caller may be autograd's own thread.
        truth, stock = (case.run("tiled", each, gradients=training) for each in (torch.float64, dtype))
        # A GPU's third run is a replay, so on other numbers than the first two.
        for seed in (1, 1, 0) if device.type == "cuda" else (0,):
            ours = Case(op, case.shape, seed, device).run("triton", dtype, gradients=training)
    # One draw cannot settle a quarter more than stock PyTorch's error, as `verify` does. A fault is far beyond these.
    rounds_to = torch.float16 if cards.takes_tf32(device, dtype) else dtype
    floor = max(1e-4, 4 * torch.finfo(rounds_to).eps)
    limits = {name: max(3 * error, floor) for name, error in relative_errors(stock, truth).items()}
    for name, (error, limit) in misses(relative_errors(ours, truth), limits).items():
        return f"its {'result' if name == 'out' else f'gradient of {name}'} errs by {error:.1e}, over {limit:.1e}"
    return ""
