import os
import sys

import pytest
import torch

from tests.support.hosts import HOSTS

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(
    AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_EC2_METADATA_DISABLED="true"
)
os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true"
)
torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.engine.late")
pytest_plugins = ["tests.support.environments", "tests.support.scheduling"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def nothing_compiled():
    """After earlier tests' graphs, stepwatch would look less closely, and torch stop compiling."""
    utils = sys.modules.get("torch._dynamo.utils")
    if utils and utils.counters:
        torch.compiler.reset()
        utils.counters.clear()


@pytest.fixture(params=HOSTS.params)
def host(request):
    return HOSTS[request.param]


@pytest.fixture(params=["pynative", "graph"])
def mode(request):
    """Each of MindSpore's."""
    import mindspore as ms

    from tests.support.hosts.mindspore import MODES

    ms.set_context(mode=MODES[request.param])
    yield request.param
    ms.set_context(mode=ms.PYNATIVE_MODE)


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def said(caplog):
    """The warnings so far that contain some text."""
    return lambda text="": [
        record.getMessage()
        for record in caplog.records
        if record.name == "stepwatch" and text in record.getMessage()
    ]


@pytest.fixture
def fake_time(monkeypatch):
    """A clock that stands still until the test moves it."""

    class FakeTime:
        now = 1000.0

        def sleep(self, seconds):
            self.now += seconds

    fake = FakeTime()
    monkeypatch.setattr("time.perf_counter", lambda: fake.now)
    return fake
