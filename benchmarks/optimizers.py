"""Time one step of Adam on the 93M parameters of AlphaFold, in 5,044 tensors, on the CPU.

python benchmarks/optimizers.py
"""

import argparse
import time

import torch
from torch import nn

import foldspeed as fs

SCALE, MAX_NORM = 1024.0, 0.1


def sides(shapes, dtype):
    """By name, a function that takes a step, and the parameters that need gradients for it."""

    def fresh(dtype):
        return [nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]

    own, theirs = fresh(dtype), fresh(dtype)
    masters = theirs if dtype == torch.float32 else fresh(torch.float32)
    ours, scaler, fused = fs.CPUAdam(own), fs.LossScaler(SCALE), torch.optim.Adam(masters, fused=True)
    for x in masters:
        x.grad = torch.zeros_like(x)

    @torch.no_grad()
    def separate_passes():
        gradients, found = [x.grad for x in masters], torch.zeros(1)
        if masters is not theirs:
            torch._foreach_copy_(gradients, [x.grad for x in theirs])
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, torch.tensor([1 / SCALE]))
        nn.utils.clip_grad_norm_(masters, MAX_NORM, foreach=True)
        fused.step()
        if masters is not theirs:
            torch._foreach_copy_(theirs, masters)

    found = {
        "CPUAdam": (ours.step, own),
        "CPUAdam with unscaling and clipping": (lambda: scaler.step(ours, MAX_NORM), own),
        "torch's fused Adam with the separate passes": (separate_passes, theirs),
    }
    if dtype == torch.float32:
        found |= {"torch's fused Adam": (fused.step, theirs), "torch's Adam": (torch.optim.Adam(theirs).step, theirs)}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    shapes = [x.shape for x in fs.AlphaFold.outline(fs.config.preset("initial_training")).parameters()]
    print(
        f"{sum(x.numel() for x in shapes):,} parameters in {len(shapes):,} tensors, {torch.get_num_threads()} threads"
    )
    for dtype in (torch.float32, torch.bfloat16):
        steps, gradients = sides(shapes, dtype), [torch.randn(shape).to(dtype) for shape in shapes]
        times = {name: [] for name in steps}
        for _ in range(1 + args.repeats):
            for name, (step, parameters) in steps.items():
                for x, gradient in zip(parameters, gradients, strict=True):
                    x.grad = gradient.clone() if x.grad is None else x.grad.copy_(gradient)
                started = time.perf_counter()
                step()
                times[name].append(time.perf_counter() - started)
        for name, each in times.items():
            print(f"{str(dtype).removeprefix('torch.')}, {name}: {1e3 * min(each[1:]):.0f} ms", flush=True)


if __name__ == "__main__":
    main()
