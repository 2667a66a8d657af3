import pytest

from tests.support.hosts import HOSTS


@pytest.fixture(params=HOSTS)
def host(request):
    return HOSTS[request.param]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("stepwatch.checkpoint.save.RETRY_WAITS_S", (0, 0))
