from foldspeed.ops.comparison import beside_stock, misses


def assert_within(errors, limit):
    """`limit` is one number, or one for each name."""
    over = misses(errors, limit if isinstance(limit, dict) else dict.fromkeys(errors, limit))
    assert not over, f"{len(over)} of {len(errors)} miss, as (error, limit): {dict(list(over.items())[:8])}"


def assert_no_worse_than_stock(ours, stock, truth):
    assert_within(*beside_stock(ours, stock, truth))
