from pathlib import Path

import pytest

import stepwatch as sw
from stepwatch.compat import composer
from stepwatch.config.loading import load_config
from tests.support.processes import ROOT


def load(text):
    Path("train.yaml").write_text(text)
    return load_config("train.yaml").callbacks


def test_a_composer_file_gives_its_callbacks_whatever_else_it_holds(said):
    speed, *others, saver = load_config(ROOT / "tests/compat/composer.yaml").callbacks
    assert (type(speed), speed.window_size) == (composer.SpeedMonitor, 20)
    assert list(map(type, others)) == [
        composer.LRMonitor,
        composer.MemoryMonitor,
        composer.GradMonitor,
    ]
    assert (saver.save_folder, saver.save_interval.spec()) == ("{run_name}/checkpoints", "1ep")
    assert len(said("image_visualizer is skipped")) == 1


def test_a_mindformers_file_gives_its_monitor_and_none_of_its_own_callbacks():
    (monitor,) = load_config(ROOT / "tests/compat/mindformers.yaml").callbacks
    assert (monitor.config.step_interval, monitor.config.target) == (2, ["up.", "down.weight"])


def test_the_list_shape_a_repeated_type_and_a_dict():
    text = "model: x\ncallbacks:\n- lr_monitor: {}\n- speed_monitor+a: {window_size: 2}\n"
    loaded = load(f"{text}- speed_monitor+b:\n- lr_monitor:\n- hang_watchdog:\n")
    names = ["LRMonitor", "SpeedMonitor", "SpeedMonitor", "LRMonitor", "HangWatchdog"]
    assert [type(each).__name__ for each in loaded] == names
    (monitor,) = load_config({"max_duration": "1ep", "callbacks": {"lr_monitor": None}}).callbacks
    assert type(monitor) is composer.LRMonitor


def test_a_section_alone_is_ours_unless_only_composer_would_take_it():
    assert type(load("callbacks: {lr_monitor: {}}")[0]) is sw.LRMonitor
    first, stopper = load(
        "callbacks: {lr_monitor: {}, early_stopper: {monitor: MyLoss, dataloader_label: b}}"
    )
    assert type(first) is composer.LRMonitor
    assert (stopper.monitor, stopper.mode) == ("eval/b/MyLoss", "min")


def test_a_later_composers_speed_monitor():
    (speed,) = load(
        "model: x\ncallbacks: {speed_monitor: {gpu_flops_available: 1e15, time_unit: hours}}"
    )
    assert speed.peak_flops == 1e15


def test_inherited_callbacks_come_along_and_the_files_own_arguments_win():
    Path("base").mkdir()
    Path("base/a.yaml").write_text(
        "inherits: [b.yaml]\ncallbacks: {speed_monitor: {window_size: 5}}"
    )
    Path("base/b.yaml").write_text("callbacks: {mlperf: {root_folder: r, index: 1}}")
    mlperf, speed = load("inherits: base/a.yaml\ncallbacks: {mlperf: {index: 2}}")
    assert (mlperf.root_folder, mlperf.index, speed.window_size) == (Path("r"), 2, 5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "model: x\nmonitor_config:\n  invert: no\n  local_los_format: log",
            r"train.yaml:4: monitor_config.local_los_format: .*did you mean 'local_loss_format'",
        ),
        ("model: x\ncallbacks:\n  speed_monitor:\n    window: 3", r"train.yaml:4: .*'window_size'"),
        ("model: x\ncallbacks:\n  sped_monitor:", r"train.yaml:3: .*did you mean 'speed_monitor'"),
        ("model: x\ncallbacks:\n  checkpoint_saver: {save_interval: 1epoc}", "did you mean 'ep'"),
        ("model: x\ncallback:\n  lr_monitor:", "has no 'callbacks:' section"),
        ("model: x\ncallbacks: 5", "expected a mapping or a list"),
        ("model: x\nsinks: [console]", "unknown key 'model'"),
        ("monitor_config: {}\nsinks: [console]", "unknown key 'monitor_config'"),
        ("inherits: [gone.yaml]", r"gone.yaml: cannot read"),
        ("inherits: [train.yaml]", "inherits from itself"),
    ],
)
def test_faults_name_their_place(text, message):
    with pytest.raises(sw.ConfigError, match=message):
        load(text)
