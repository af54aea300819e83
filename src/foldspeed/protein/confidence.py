"""Scores of chains and of their interfaces, from the errors that the model expects."""

import itertools

import torch
from torch import Tensor

from foldspeed.protein.precision import full_precision

PAE_BIN_WIDTH = 0.5  # Å
_IPSAE_CUTOFF = 10.0  # Å


def tm_terms(errors: Tensor, residues: Tensor) -> Tensor:
    """What each error counts for in the TM-score of a structure of so many residues."""
    return 1 / (1 + (errors / (1.24 * (residues.clamp(min=19) - 15) ** (1 / 3) - 1.8)).square())


def predicted_tm(counts: Tensor, residues: Tensor) -> Tensor:
    """The best over aligned residues. counts [n, bins] is how many of the scored ones are expected in each bin."""
    errors = (torch.arange(counts.shape[-1], dtype=counts.dtype, device=counts.device) + 0.5) * PAE_BIN_WIDTH
    with full_precision(counts):
        return (counts @ tm_terms(errors, residues) / (counts.sum(-1) + 1e-8)).max()


def interface_tm(counts: Tensor, members: Tensor) -> Tensor:
    """ipTM, in which a residue scores only other chains. counts [n, chains, bins]; members [n, chains] of 0 and 1."""
    return predicted_tm((counts * (members.sum(1, keepdim=True) - members)[..., None]).sum(1), members.sum())


def chain_scores(counts: Tensor, chains: Tensor) -> Tensor:
    """[chains, chains]: each chain's pTM on the diagonal, and off it the ipTM of each pair by itself."""
    rows = [counts[chains == number] for number in range(counts.shape[1])]
    scores = counts.new_empty(len(rows), len(rows))
    for a, b in itertools.combinations_with_replacement(range(len(rows)), 2):
        both = rows[a][:, a] if a == b else torch.cat([rows[a][:, b], rows[b][:, a]])
        scores[a, b] = scores[b, a] = predicted_tm(both, counts.new_tensor(len(both)))
    return scores


def ipsae(pae: Tensor, chains: Tensor) -> Tensor:
    """[chains, chains], symmetric (Dunbrack 2025). Only pairs within 10 Å of error count, so loose ends do not."""
    parts = [(chains == number).nonzero()[:, 0] for number in range(int(chains.max()) + 1)]
    scores = pae.new_zeros(len(parts), len(parts))
    for (a, aligned), (b, scored) in itertools.permutations(enumerate(parts), 2):
        errors = pae[aligned[:, None], scored]
        count = (is_near := errors < _IPSAE_CUTOFF).sum(1).to(pae.dtype)
        scores[a, b] = ((tm_terms(errors, count.clamp(min=27)[:, None]) * is_near).sum(1) / count.clamp(min=1)).max()
    return torch.maximum(scores, scores.T)
