"""Time one Evoformer block, or each of its layers, on several backends in turn. The best run of each counts."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import foldspeed as fs
from foldspeed.ops import Residual, autocast, choose, dtype_for

Piece = Callable[[], Tensor | tuple[Tensor, ...]]


def pieces(
    block: fs.nn.EvoformerBlock, s: int, n: int, dtype: torch.dtype, layers: bool
) -> Iterator[tuple[str, Piece]]:
    msa, pair = (torch.randn(*shape, dtype=dtype, requires_grad=True) for shape in ((s, n, 256), (n, n, 128)))
    msa_mask, pair_mask = torch.ones(s, n), torch.ones(n, n)
    if layers:
        columns, turned = (x.detach().transpose(0, 1).requires_grad_() for x in (msa, pair))
        yield "row attention", lambda: block.row_attention(msa, pair, msa_mask, Residual(msa))
        yield "column attention", lambda: block.column_attention(columns, msa_mask.T, Residual(columns))
        yield "MSA transition", lambda: block.msa_transition(columns, Residual(columns))
        yield "outer product", lambda: block.outer_product(columns, msa_mask.T, Residual(pair))
        yield "outgoing", lambda: block.pair.outgoing(pair, pair_mask, Residual(pair))
        yield "incoming", lambda: block.pair.incoming(turned, pair_mask, Residual(turned))
        yield "starting", lambda: block.pair.starting(pair, pair_mask, Residual(pair))
        yield "ending", lambda: block.pair.ending(turned, pair_mask, Residual(turned))
        yield "pair transition", lambda: block.pair.transition(pair, Residual(pair))
    yield "block", lambda: block(msa, pair, msa_mask, pair_mask)


def seconds(piece: Piece, training: bool, dtype: torch.dtype) -> float:
    started = time.perf_counter()
    with torch.set_grad_enabled(training), autocast(dtype):
        results = piece()
    if training:
        results = results if isinstance(results, tuple) else (results,)
        torch.autograd.backward(results, [x.detach() for x in results])
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=128)
    parser.add_argument("--residues", type=int, default=256)
    parser.add_argument("--backends", nargs="+", default=["reference", "tiled", "native"])
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", action="store_true", help="time each layer too")
    args = parser.parse_args()
    torch.manual_seed(0)
    block, dtype = fs.nn.EvoformerBlock(), dtype_for(args.precision)
    build = choose("auto", "cpu", dtype)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)

    print(f"{args.sequences} × {args.residues}, {dtype}, {torch.get_num_threads()} threads, {build}")
    print(f"{'seconds (speed-up)':28}" + "".join(f"{backend:>18}" for backend in args.backends))
    for name, piece in pieces(block, args.sequences, args.residues, dtype, args.layers):
        for training in (False, True):
            times = defaultdict(list)
            for _ in range(args.repeats):
                for backend in args.backends:
                    fs.accelerate(block, backend).train(training)
                    times[backend].append(seconds(piece, training, dtype))
            best = [min(each) for each in times.values()]
            label = f"{name}, {'training' if training else 'forward'}"
            print(f"{label:28}" + "".join(f"{f'{x:.3f} ({best[0] / x:.2f}×)':>18}" for x in best), flush=True)


if __name__ == "__main__":
    main()
