import torch


def relative_errors(found, truth):
    """The error of each tensor, as a share of its norm.

    A tensor that is zero in exact arithmetic (softmax ignores a constant) has no norm to go by. It takes that of a
    tensor as large as itself whose elements are as large as those of the largest.
    """
    assert found.keys() == truth.keys()
    sizes = {name: x.double().square().mean().sqrt().item() if x.numel() else 0.0 for name, x in truth.items()}
    largest, errors = max(sizes.values()) or 1.0, {}
    for name, x in truth.items():
        assert found[name].shape == x.shape, name
        difference = (found[name].double() - x.double()).square().mean().sqrt().item() if x.numel() else 0.0
        errors[name] = difference / (sizes[name] if sizes[name] > 1e-12 * largest else largest)
    return errors


def assert_within(errors, limit):
    """`limit` is one number, or one for each name."""
    limits = limit if isinstance(limit, dict) else dict.fromkeys(errors, limit)
    misses = {name: (error, limits[name]) for name, error in errors.items() if not error <= limits[name]}
    assert not misses, f"{len(misses)} of {len(errors)} miss, as (error, limit): {dict(list(misses.items())[:8])}"


def assert_no_worse_than_stock(ours, stock, truth, pooled_draws=32):
    """Each error in bfloat16 is at most 1.25 times stock PyTorch's. The three arguments give the results for a seed.

    In a vector of a few elements the ratio of two rounding errors is mostly chance. So a miss on the first draw is
    settled on a fixed number of them, pooled.
    """
    for count in (1, pooled_draws):
        draws = [(ours(seed), stock(seed), truth(seed)) for seed in range(count)]
        *pooled, exact = (
            {name: torch.stack([x[name] for x in each]) for name in each[0]} for each in zip(*draws, strict=True)
        )
        errors, stock_errors = (relative_errors(found, exact) for found in pooled)
        # Where stock PyTorch has rounded nothing to bfloat16, float32's limit is the one that holds.
        limits = {name: max(1.25 * error, 1e-5) for name, error in stock_errors.items()}
        if all(errors[name] <= limit for name, limit in limits.items()):
            break
    assert_within(errors, limits)
