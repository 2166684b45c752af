import pytest

from tests.chaos.checks import violations
from tests.chaos.faults import KINDS, draw
from tests.chaos.history import History
from tests.chaos.run import run
from tests.chaos.stack import Stack
from tests.support.postgres import reachable_folder


@pytest.mark.long
@pytest.mark.timeout(400)
def test_one_fault_of_each_kind_breaks_no_promise():
    history, kinds = History(seed=1), sorted(set(KINDS))
    with reachable_folder() as folder, Stack(folder, is_synchronous=False) as stack:
        stack.launch(["rig"])
        run(stack, history, draw(history.seed, len(kinds), ["rig"], longest=4, kinds=kinds))
    assert violations(history) == {}
    assert len(history.faults) == len(kinds)
    assert history.watched
