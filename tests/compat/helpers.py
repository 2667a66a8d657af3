import inspect
import pickle

from stepwatch.config.loading import describe_config, load_config


def defaults_of(cls):
    """Each argument in order, with its default or `...`."""
    parameters = inspect.signature(cls).parameters.values()
    return [(p.name, ... if p.default is p.empty else p.default) for p in parameters]


def assert_rebuilds(callback):
    """From the configuration in run.json, and from a pickle."""
    config = describe_config([callback], [])
    (loaded,) = load_config(config).callbacks
    for rebuilt in (loaded, pickle.loads(pickle.dumps(callback))):
        assert type(rebuilt) is type(callback)
        assert describe_config([rebuilt], []) == config
    assert "._" not in str(config)
