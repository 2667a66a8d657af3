import pytest

from tests.support.hosts import HOSTS


@pytest.fixture(params=HOSTS)
def host(request):
    return HOSTS[request.param]
