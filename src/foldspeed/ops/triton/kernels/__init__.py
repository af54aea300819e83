"""The kernels. Upper-case arguments are fixed at compile time, and those named B… are the sides of a tile.

No kernel is compiled for a length, none adds atomically, and every stride is multiplied in 64 bits. Each grid has one
axis, as the others stop at 65,535.

Where an argument is annotated `Tokens` it may be `Planes`, and an `Affine` may be `Unbiased`. Triton takes no None in a
tuple, so kernels tell these apart by their lengths. It evaluates annotations, so those with a `|` are in quotes.
"""
