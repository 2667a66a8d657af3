import pytest


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("stepwatch.checkpoint.save_job.RETRY_WAITS_S", (0, 0))
