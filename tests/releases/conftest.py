import pytest

from tests.support.postgres import reachable_folder
from tests.support.releases import RELEASES, install


@pytest.fixture(scope="session", params=RELEASES)
def shared_release(request):
    with reachable_folder() as folder:
        yield install(request.param, folder)
