import json
import sys
from pathlib import Path

import jsonschema
import pytest

import stepwatch as sw
from stepwatch.config.loading import describe_config, load_config
from stepwatch.config.schema import config_schema
from tests.support import toy

TEXT = """\
# café
callbacks:
  grad_monitor:
    log_layer_grad_norms: yes
    every: 5e4sp
  lr_monitor:
  speed_monitor: {window_size: 1e2, flops_per_token: 1e-4}
sinks:
  - console:
      line_interval_s: 30
"""
AS_DICT = {
    "callbacks": [
        {"grad_monitor": {"log_layer_grad_norms": True, "every": "50000sp"}},
        {"lr_monitor": {}},
        {"speed_monitor": {"flops_per_token": 0.0001}},
    ],
    "sinks": {"console": {"line_interval_s": 30}},
}


class Mine(sw.Callback):
    rate: float
    label: str | None = "default"


def resolved(source):
    config = load_config(source)
    return describe_config(config.callbacks, config.sinks or [])


def saved(content):
    path = Path("stepwatch.yaml")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", " \t\n"),
        f"---\n{TEXT}...\n",
        TEXT.replace("1e-4", '"1e-4"'),
        TEXT.replace("{window_size: 1e2,", "{<<: {window_size: 100},"),
        TEXT.replace("window_size: 1e2", "window_size: "),
        json.dumps(AS_DICT),
        json.dumps(AS_DICT, indent="\t").encode("utf-8-sig"),
    ],
    ids=range(13),
)
def test_files_as_people_save_them_load_alike(content):
    assert resolved(saved(content)) == resolved(str(saved(content))) == resolved(AS_DICT)
    assert load_config(saved(content)).callbacks[2].flops_per_token == 0.0001


@pytest.mark.parametrize("content", ["", "# nothing\n", "callbacks:\nsinks:\n", "callbacks: {}\n"])
def test_empty_values_mean_the_defaults(run_dir, content):
    toy.train(run_dir, 1, config=saved(content), sinks=None)
    assert toy.manifest(run_dir)["config"] == describe_config(sw.defaults(), [sw.Console()])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("calbacks:\n", ":1: calbacks: unknown key 'calbacks'; did you mean 'callbacks'?"),
        ("grad_monitor:\n", ":1: grad_monitor: belongs under 'callbacks:'"),
        ("callbacks:\n  gradmonitor:\n", ":2: callbacks.gradmonitor: unknown callback 'gradmonitor'; did you mean 'grad_monitor'?"),
        ("callbacks:\n  - lr_monitor\n  - GradMonitor\n", ":3: callbacks[1]: unknown callback 'GradMonitor'; did you mean 'grad_monitor'?"),
        ("callbacks:\n  console:\n", ":2: callbacks.console: 'console' is a sink"),
        ("callbacks:\n  grad_monitor:\n    evry: 2\n", ":3: callbacks.grad_monitor.evry: unknown argument 'evry'; did you mean 'every'?"),
        ("callbacks:\n  lr_monitor:\n  lr_monitor:\n", ":3: callbacks.lr_monitor: repeated key; it is also on line 2"),
        ('{"sinks": [],\n "sinks": []}', ":2: sinks: repeated key"),
        ("callbacks:\n- speed_monitor:\n    window_size: many\n", ":3: callbacks[0].speed_monitor.window_size: should be a valid integer"),
        ("callbacks:\n  speed_monitor:\n    window_size: true\n", ":3: callbacks.speed_monitor.window_size: expected a number"),
        ("callbacks:\n  speed_monitor:\n    window_size: 0\n", ":3: callbacks.speed_monitor.window_size: should be greater than 0"),
        ("callbacks:\n  speed_monitor: {flops_per_token: 1, flops_per_sample: 1}\n", ":2: callbacks.speed_monitor: give flops_per_token or"),
        ("callbacks:\n  grad_monitor:\n    every: 2epochs\n", ":3: callbacks.grad_monitor.every: bad time string '2epochs': unknown unit 'epochs'; did you mean 'ep'?"),
        ("callbacks:\n  grad_monitor:\n    every:\n      any_of:\n        - 5\n        - fixed:\n            warmup_step: 1\n", ":7: callbacks.grad_monitor.every.any_of[1].fixed.warmup_step: unknown argument 'warmup_step'; did you mean 'warmup_steps'?"),
        ("callbacks:\n  grad_monitor:\n    every: allways\n", ":3: callbacks.grad_monitor.every: unknown schedule 'allways'; did you mean 'always'?"),
        ("callbacks:\n\tgrad_monitor:\n", ":2: grad_monitor: this line has a tab"),
        ("callbacks:\n\xa0\xa0grad_monitor:\n", ":2: grad_monitor: this line has a no-break space"),
        ("sinks:\n  console:\xa0x\n  tensorboard:\n", ":2: console: this line has a no-break space"),
        ('// mine\n{"sinks": []}', ":1: a comment starts with '#'"),
        ("callbacks:\n  - grad_monitor:\n    every: 2\n", ":2: callbacks[0]: expected one callback's name, with its arguments indented"),
        ("callbacks:\n  grad_monitor: 5\n", ":2: callbacks.grad_monitor: expected a mapping of arguments"),
        ("callbacks: 5\n", ":1: callbacks: expected a mapping or a list"),
        ("- lr_monitor\n", ":1: expected a mapping with 'callbacks:'"),
        ("callbacks:\n  no_such.module:Thing:\n", ":2: callbacks.no_such.module:Thing: cannot import 'no_such.module'"),
        ("callbacks:\n  os:getcwd:\n", ":2: callbacks.os:getcwd: os:getcwd is not a subclass of stepwatch.Callback"),
        (f"callbacks:\n  {__name__}:Mine:\n", f":2: callbacks.{__name__}:Mine.rate: this argument is required"),
        ("sinks:\n  console: a: b\n", ":2: console: not valid YAML"),
        ("sinks: !!python/object/apply:os.getcwd []\n", ":1: sinks: not valid YAML"),
        ("sinks:\n---\nsinks:\n", ":2: the file must be one YAML document"),
        ("a: 1\n\0", ":2: this is not text"),
        ("#" * 1_000_001, ": a configuration may not be larger than 1 MB"),
        ("[" * 500_000, ":1: nested deeper than 32 levels"),
        ("a: &a [*a]\n", ":1: the alias *a refers to nothing"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), ":33: nested deeper"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)), ":6: more than 10,000 values"),
    ],
    ids=lambda value: value[:30],
)  # fmt: skip
def test_a_fault_gives_file_line_key_and_a_hint_before_training(run_dir, content, message):
    with pytest.raises(sw.ConfigError) as raised:
        toy.watch(run_dir, config=saved(content))
    assert str(raised.value).startswith(f"stepwatch.yaml{message}")
    assert raised.value.__cause__ is None
    assert not run_dir.exists()


def test_every_fault_is_listed_at_once():
    with pytest.raises(sw.ConfigError) as raised:
        load_config({"callbacks": {"grad_monitor": {"evry": 1, "every": 0}}, "sinks": ["consol"]})
    assert len(str(raised.value).splitlines()) == 3


def test_a_missing_file_is_named():
    with pytest.raises(sw.ConfigError, match=r"absent\.yaml: cannot read.*No such file"):
        load_config("absent.yaml")


@pytest.mark.parametrize("separator", [":", "."])
def test_a_users_class_comes_by_import_path_and_values_by_declared_type(separator):
    text = f"callbacks:\n  {__name__}{separator}Mine: {{rate: 1e-4, label: no}}\n"
    (mine,) = load_config(saved(text)).callbacks
    assert (type(mine), mine.rate, mine.label) == (Mine, 0.0001, "no")


def test_a_users_class_comes_by_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[stepwatch.callbacks]\nmine = {__name__}:Mine\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    config = {"callbacks": {"mine": {"rate": 2}}}
    assert load_config(config).callbacks[0].rate == 2
    jsonschema.validate(config, config_schema())


@pytest.mark.slow
@pytest.mark.parametrize("defaults", [True, False])
def test_the_configuration_in_run_json_builds_the_same_run(tmp_path, defaults):
    callbacks = [
        sw.GradMonitor(every=~sw.Fixed(1, 2) & (sw.Elapsed("1min") | 2)),
        sw.SpeedMonitor(count_samples=len),
        Mine(rate=0.5, label=None),
    ]
    first, second = tmp_path / "first", tmp_path / "second"
    toy.train(
        first, callbacks=callbacks, sinks=[sw.TensorBoard(tmp_path / "tb")], defaults=defaults
    )
    config = toy.manifest(first)["config"]
    toy.train(second, config=config, sinks=None)
    assert toy.manifest(second)["config"] == config
    assert toy.series(second, "grad/norm") == toy.series(first, "grad/norm")
    assert list(toy.series(second, "grad/norm")) == [1, 4, 6]
    assert bool(toy.series(second, "lr/group0")) == defaults
    jsonschema.validate(config, config_schema())


def test_a_callback_replaces_the_default_of_its_class(run_dir):
    toy.train(run_dir, 4, config={"callbacks": {"grad_monitor": {"every": 2}}})
    assert list(toy.series(run_dir, "grad/norm")) == [2, 4]
    assert len(toy.series(run_dir, "lr/group0")) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"callback": {}},
        {"callbacks": {"gradmonitor": {}}},
        {"callbacks": [{"grad_monitor": {"evry": 1}}]},
        {"callbacks": {"speed_monitor": {"window_size": 0}}},
        {"sinks": ["grad_monitor"]},
    ],
)
def test_the_schema_refuses_what_the_loader_refuses(config):
    with pytest.raises(sw.ConfigError):
        load_config(config)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(config, config_schema())
