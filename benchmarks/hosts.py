"""Time each installed host's own block before and after `accelerate`, and measure its memory in training.

make hosts && .venv/hosts/bin/python benchmarks/hosts.py
"""

import argparse
import copy
import time
from functools import partial

from foldspeed import memory

memory.spare_page_faults()  # For both sides.

import torch  # noqa: E402
from host_blocks import blocks, inputs  # noqa: E402
from scaling import growth  # noqa: E402

import foldspeed as fs  # noqa: E402
from foldspeed.nn.base import randomise  # noqa: E402
from foldspeed.ops import autocast, dtype_for  # noqa: E402

BLOCKS = {name: block for name, block in blocks().items() if "," not in name}
CHUNKS = (4, 16, 64)


def run(block, module, data, dtype, training, chunk=None):
    """-> the seconds. In prediction the host may work in place."""
    own = {name: x.clone().requires_grad_(training) if name in block.widths else x for name, x in data.items()}
    module.train(training).zero_grad()
    started = time.perf_counter()
    with torch.set_grad_enabled(training), autocast(dtype):
        out = block.call(module, own, chunk, not training and chunk is not None)
    if training:
        torch.autograd.backward(list(out.values()), [data[name].to(x.dtype) for name, x in out.items()])
    return time.perf_counter() - started


def peak(block, module, data, dtype):
    """Beyond the inputs, the weights and their gradients."""
    run(block, module, inputs(block, 1, 4, 8), dtype, True)
    own = sum(data[name].nbytes for name in block.widths) + sum(x.nbytes for x in module.parameters())
    module.zero_grad()
    return growth(partial(run, block, module, data, dtype, True)) - own


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", nargs="+", choices=BLOCKS, default=[x for x in BLOCKS if BLOCKS[x].is_installed()])
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--residues", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    dtype = dtype_for(args.precision)
    memory.keep_freed(False)
    made = {}
    for name in args.hosts:  # Memory comes first, while the heap has no holes.
        block, theirs = BLOCKS[name], randomise(BLOCKS[name].make())
        data, ours = inputs(block, 1, 128, args.residues), fs.accelerate(copy.deepcopy(theirs))
        made[name] = block, theirs, ours, data, [peak(block, x, data, dtype) / 1e6 for x in (ours, theirs)]
    memory.keep_freed(True)
    for name, (block, theirs, ours, data, (small, large)) in made.items():
        best = min((None, *CHUNKS), key=partial(run, block, theirs, data, dtype, False))
        cells = []
        for training, chunk in ((False, best), (True, None)):  # The hosts do not chunk in training.
            times = [[run(block, x, data, dtype, training, chunk) for x in (theirs, ours)] for _ in range(args.repeats)]
            slow, fast = map(min, zip(*times, strict=True))
            cells.append(f"{slow:.2f} s, {fast:.2f} s: {slow / fast:.2f}×")
        sizes = f"{large:,.0f} MB, {small:,.0f} MB: 1/{large / small:.1f}"
        print(f"| {name} | {' | '.join(cells)} | {sizes} | chunks of {best}", flush=True)


if __name__ == "__main__":
    main()
