"""Which true copy of a protein each predicted chain stands for (Evans et al. 2021, Section 7.3)."""

import numpy as np
import torch
from torch import Tensor

from foldspeed.protein.scores import superpose

_UNSEEN = 1e4  # Å. The cost of a copy with nothing resolved, so that it is taken last.


@torch.no_grad()
def choose_copies(predicted: Tensor, copies: Tensor, mask: Tensor, chains: Tensor, proteins: Tensor) -> Tensor:
    """-> [n]: the copy that each residue is held against. No two chains share one, and their order does not matter.

    predicted [n, 3] has the Cα atoms. copies [k, n, 3] and mask [k, n] have each of them in every true copy of its
    protein. chains and proteins [n] number each residue's. The work is done on the host.
    """
    device, mask = predicted.device, mask.cpu().double()
    predicted, copies = predicted.cpu().double().nan_to_num(0, 0, 0), copies.cpu().double().nan_to_num(0, 0, 0)
    _, firsts, chain_of = np.unique(chains.cpu().numpy(), return_index=True, return_inverse=True)
    members = torch.from_numpy(chain_of[:, None] == np.arange(len(firsts))).double()
    seen, protein_of = mask @ members, proteins.cpu().numpy()[firsts]

    # The anchor is the chain with the fewest copies to try, and then the longest.
    tries = (seen >= 3).sum(0).tolist()
    anchor = min(range(len(firsts)), key=lambda i: (tries[i] or len(copies) + 1, -float(seen[:, i].max())))
    found = []
    for copy in (seen[:, anchor] >= min(3, float(seen[:, anchor].max()))).nonzero()[:, 0]:
        motion = superpose(copies[copy], predicted, mask[copy] * members[:, anchor])
        squared = ((motion.apply(copies) - predicted).square().sum(-1) * mask) @ members
        costs = torch.where(seen > 0, (squared / seen).sqrt(), _UNSEEN) * members.sum(0).sqrt()
        found.append(_nearest_first(costs.numpy(), protein_of))
    return torch.from_numpy(min(found, key=lambda x: x[0])[1][chain_of]).to(device)


def _nearest_first(costs: np.ndarray, proteins: np.ndarray) -> tuple[float, np.ndarray]:
    """costs [copies, chains] -> the sum of the squares of those taken, and each chain's copy."""
    total, chosen = 0.0, np.zeros(len(proteins), np.int64)
    for _ in proteins:
        copy, chain = np.unravel_index(costs.argmin(), costs.shape)
        total, chosen[chain] = total + costs[copy, chain] ** 2, copy
        costs[:, chain] = costs[copy, proteins == proteins[chain]] = np.inf
    return total, chosen
