import pytest
from mindspore import nn

import stepwatch as sw
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import judge
from tests.support.hosts.mindspore import Net, dataset, model_for

pytestmark = pytest.mark.mindspore


@pytest.mark.parametrize(
    ("bug", "rate"),
    [
        (None, 0.01),
        ("no_gradient", 0.01),
        ("not_optimized", 0.01),
        ("not_updating", 1e-14),
        ("zero_lr", 0.0),
    ],
)
def test_a_bug_is_named(run_dir, bug, rate):
    network = Net()
    if bug == "no_gradient":
        network.unused = nn.Dense(2, 2)
    trained = (network.down if bug == "not_optimized" else network).trainable_params()
    model = model_for(network, nn.AdamWeightDecay(trained, rate))
    sw.attach(model, run_dir=run_dir, sinks=[])
    model.train(9, dataset())
    verdict = judge(Glance(run_dir))
    assert [each["check"] for each in verdict.findings] == [bug] * bool(bug)
    assert {"repeated_data", "nonfinite_weights"} <= set(verdict.checked)
