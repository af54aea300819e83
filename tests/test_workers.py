import math
import os

import pytest

from foldspeed.errors import FoldspeedError
from foldspeed.workers import in_workers


@pytest.mark.parametrize("count", [0, 2])
def test_results_come_in_order_and_an_error_in_its_turn(count):
    begun = []
    results = in_workers(math.sqrt, (begun.append(x) or x for x in (4, 9, -1, *[1] * 9)), count, int)
    assert next(results) == 2 and len(begun) == (4 if count else 1) and next(results) == 3
    with pytest.raises(ValueError, match="math domain|nonnegative"):  # noqa: RUF043
        next(results)


def test_what_a_worker_prints_is_no_answer_and_its_death_is_a_message():
    assert list(in_workers(print, ["noise"], 1)) == [None]
    with pytest.raises(FoldspeedError, match="ended with status 7"):
        list(in_workers(os._exit, [7], 1))


def test_closing_ends_the_workers():
    results = in_workers(eval, ["__import__('os').getpid()", "__import__('time').sleep(600)"], 1)
    worker = next(results)
    results.close()
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)
