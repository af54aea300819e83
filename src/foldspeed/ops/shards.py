"""How the rows of the MSA and of the pair are shared between processes."""

from collections.abc import Callable, Iterator

from torch import Tensor


class Shards:
    """The moves of dynamic axial parallelism. This class is the case of one process, where nothing moves.

    A subclass holds some of the rows on each of `size` ranks, not always as many on each. `split`, `gather` and
    `transpose` must have their true adjoints as backward. `total` is the length of the sharded axis over all ranks.
    """

    size = 1

    def split(self, whole: Tensor, dim: int) -> Tensor:
        """This rank's part of a tensor that every rank holds."""
        return whole

    def gather(self, part: Tensor, dim: int, total: int) -> Tensor:
        """The parts of all ranks, joined."""
        return part

    def scatter_sum(self, whole: Tensor, dim: int) -> Tensor:
        """This rank's part of the sum over ranks: the adjoint of `gather`."""
        return whole

    def in_turn(self, part: Tensor, total: int) -> Iterator[tuple[slice, Tensor]]:
        """The part of each rank along the first axis, with its place, one at a time. It takes no gradient."""
        yield slice(0, total), self.gather(part, 0, total)

    def transpose(self, part: Tensor, total: int, spare: Tensor | None = None) -> Tensor:
        """[some rows, columns, c] -> [some columns, rows, c].

        With gradients off the result may be written over `spare`, which has its shape and may be `part` itself.
        """
        return part.transpose(-3, -2)

    def start_transpose(self, part: Tensor, total: int, spare: Tensor | None = None) -> Callable[[], Tensor]:
        """As `transpose`, but other work can go on until the result is called for, and likewise in backward."""
        result = self.transpose(part, total, spare)
        return lambda: result


WHOLE = Shards()

GROUP_BYTES = 2**25  # An operand this small is not worth reading the input again for.


def channel_groups(channels: int, n: int, element_bytes: int, ranks: int, least: int | None = None) -> list[slice]:
    """Triangle multiplication's channels, in groups whose gathered operand is a quarter of a rank's share of the pair.

    The groups depend on no rank's own number of rows, since all ranks gather together. `least` stands in for
    GROUP_BYTES.
    """
    wanted = -(-n * n * channels * element_bytes * ranks**2 // (least or GROUP_BYTES))
    count = max(1, min(4 * ranks, channels, wanted))
    return [slice(channels * i // count, channels * (i + 1) // count) for i in range(count)]
