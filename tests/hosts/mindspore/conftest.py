import pytest


@pytest.fixture(params=["pynative", "graph"])
def mode(request):
    import mindspore as ms

    from tests.support.hosts.mindspore import MODES

    ms.set_context(mode=MODES[request.param])
    yield request.param
    ms.set_context(mode=ms.PYNATIVE_MODE)
