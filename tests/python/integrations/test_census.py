"""Every MoE model of the installed transformers runs, or says that it does not."""

import warnings

import census
from small_models import transformers


def test_the_census_is_that_of_the_docs():
    """With another transformers than the table's, a change is only shown, unless it is wrong."""
    taken, documented = census.take(), census.documented()
    allowed = {census.YES, census.DECLINED, census.WARNED}
    assert {name: found for name, found in taken.items() if set(found or ()) - allowed} == {}
    if f"transformers {transformers.__version__} " in documented:
        assert census.table(taken) == documented
        return
    then = census.parsed(documented)
    changes = [f"{n}: {then.get(n)} is now {now}" for n, now in taken.items() if now != then.get(n)]
    if changes:
        warnings.warn("\n".join(["run tests/python/support/census.py", *changes]), stacklevel=1)
    ran = [found for found in taken.values() if found]
    assert sum(found.count(census.YES) for found in ran) > 2 * len(ran) > len(taken)
