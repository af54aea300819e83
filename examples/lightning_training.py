"""Train AlphaFold under Lightning, and write weights for `foldspeed predict`.

python examples/lightning_training.py examples/demo out/lightning --devices 2 --dap 2
"""

import argparse
from pathlib import Path

import lightning

from foldspeed.lightning import AlphaFoldModule, FoldspeedStrategy

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path, help="a folder of structures and alignments")
parser.add_argument("out", type=Path)
parser.add_argument("--preset", default="tiny")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--precision", default="32-true", help="or bf16-mixed, or 16-mixed")
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--dap", type=int, default=1)
parser.add_argument("--zero", type=int, default=0)
args = parser.parse_args()

lightning.seed_everything(0)
module = AlphaFoldModule(args.preset, args.data)
trainer = lightning.Trainer(
    strategy=FoldspeedStrategy(zero=args.zero, dap=args.dap, find_unused_parameters=False),
    devices=args.devices,
    precision=args.precision,
    max_steps=args.steps,
    log_every_n_steps=1,
    default_root_dir=args.out,
)
trainer.fit(module)
module.save_weights(args.out / "weights.safetensors")
