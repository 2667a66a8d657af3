import os
import random
import sys
from pathlib import Path

import pytest

import stepwatch as sw
from stepwatch.gpu import driver
from stepwatch.gpu.xid import sources
from stepwatch.gpu.xid.actions import by_code
from stepwatch.gpu.xid.catalogue import look_up
from stepwatch.gpu.xid.parsing import XidError, address, parse
from tests.gpu.helpers import At
from tests.support import toy
from tests.support.faults import incidents, outline
from tests.support.hosts.job import Job
from tests.support.processes import wait_until

SHAPES = [
    ("NVRM: Xid (0000:04:00): 8, Channel 00000002", (8, "0000:04:00", "Channel 00000002")),
    (
        "[Mon Mar  3 09:10:11 2025] NVRM: Xid (PCI:0000:5d:00): 120, pid=77, name=python3, GSP task "
        "exception, type 5",
        (120, "0000:5d:00", "GSP task exception, type 5", 77, "python3"),
    ),
    (
        "2025-06-01T01:02:03,456789+00:00 NVRM: Xid (PCI:0000:1a:00): 43, pid=9, name=pt_main, Ch 1",
        (43, "0000:1a:00", "Ch 1", 9, "pt_main"),
    ),
    (
        "NVRM: Xid (PCI:0000:07:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.",
        (79, "0000:07:00", "GPU has fallen off the bus."),
    ),
    (
        "NVRM: GPU 0000:B1:00.0: GPU has fallen off the bus.",
        (79, "0000:b1:00", "GPU has fallen off the bus."),
    ),
    (
        "[ 99.5] NVRM: Xid (PCI:000a:02:00): 154, GPU recovery action changed from 0x0 (None) to 0x1",
        (154, "000a:02:00", "GPU recovery action changed from 0x0 (None) to 0x1"),
    ),
    (
        "NVRM: Xid (PCI:0000:20:1d): 63, pid=412, Row Remapper: New row, reset gpu.",
        (63, "0000:20:1d", "Row Remapper: New row, reset gpu.", 412),
    ),
    (
        "[ 12.000001] [ T55] NVRM: Xid (PCI:0000:3c:00): 31, pid=54, name=my job, intr 0. MMU Fault",
        (31, "0000:3c:00", "intr 0. MMU Fault", 54, "my job"),
    ),
    (
        "kernel: NVRM: Xid (PCI:0000:d2:00): 74, pid='<unknown>', name=<unknown>, NVLink: link 3",
        (74, "0000:d2:00", "NVLink: link 3"),
    ),
    ("4,881,5120,-;NVRM: Xid (PCI:0000:8b:00): 48, DBE at 2, 1", (48, "0000:8b:00", "DBE at 2, 1")),
    ("[Mon Mar  3 09:10:11 2025] NVRM: GPU at PCI:0000:5d:00: GPU-11111111-2222-3333", None),
    ("NVRM: loading NVIDIA UNIX x86_64 Kernel Module", None),
    ("nvidia-nvswitch0: SXid (PCI:0000:c3:00.0): 12028, Non-fatal", None),
]


@pytest.mark.parametrize(("line", "expected"), SHAPES)
def test_each_shape_of_line(line, expected):
    assert parse(line) == (expected and XidError(*expected))


@pytest.mark.parametrize("seed", range(5))
def test_any_combination_of_the_optional_parts_gives_its_fields_back(seed):
    chance = random.Random(seed)
    prefixes = [
        "",
        "[ 1.5] ",
        "[ 1.5] [ T7] ",
        "Jan  2 03:04:05 node kernel: ",
        "3,1,2,-;",
        "(7): 9, ",
    ]
    for _ in range(400):
        gpu = "{:04x}:{:02x}:{:02x}".format(*map(chance.randrange, (1 << 16, 256, 32)))
        code, pid = chance.randrange(1000), chance.choice([None, chance.randrange(1, 1 << 22)])
        name = chance.choice([None, "python3.11", "pt_main thread"])
        text = chance.choice(["Ch 00000008", "a, b: 31, pid=5", "to 0x4 (Drain and Reset)", "ü"])
        line = f"{chance.choice(prefixes)}NVRM: Xid ({chance.choice(['', 'PCI:'])}"
        line += f"{chance.choice([gpu, gpu.upper()])}): {code}, "
        line += f"pid={pid}, " if pid else chance.choice(["", "pid='<unknown>', "])
        line += f"name={name}, " if name else chance.choice(["", "name=<unknown>, "])
        assert parse(line + text + chance.choice(["", "\r", " "])) == (code, gpu, text, pid, name)
        assert address(f"0000{gpu.upper()}.0") == gpu


@pytest.mark.parametrize("seed", range(5))
def test_a_mangled_line_never_raises(seed):
    chance, found = random.Random(seed), 0
    for _ in range(2000):
        line = list(chance.choice(SHAPES)[0])
        for _ in range(chance.randrange(4)):
            place = chance.randrange(len(line))
            line[place : place + chance.randrange(3)] = chance.choice("(),:='0٣²\0 x")
        if error := parse("".join(line[: chance.choice([None, chance.randrange(99)])])):
            found += bool(look_up(error).advice)
    assert found > 200


def test_the_default_actions():
    stops = [48, 62, 64, 74, 79, 94, 95, 109, 119, 120, 140]
    assert [code for code in range(200) if look_up(XidError(code, "")).action == "stop"] == stops
    changed = "GPU recovery action changed from {} to {}".format
    assert look_up(XidError(154, "", changed("0x1 (GPU Reset)", "0x0 (None)"))).action == "warn"
    entry = look_up(XidError(154, "", changed("0x0 (None)", "0x2 (Node Reboot Required)")))
    assert (entry.action, entry.advice) == ("stop", "The driver asks for: Node Reboot Required.")


def test_keys_are_lists_and_ranges_and_the_narrower_wins():
    found = by_code({"13, 43,63-64": "warn", 43: ["save", "stop"], "0-100": "ignore"})
    words = {code: found[code].words for code in (0, 13, 43, 64, 65)}
    assert words == {
        0: ("ignore",),
        13: ("warn",),
        43: ("save", "stop"),
        64: ("warn",),
        65: ("ignore",),
    }
    assert 101 not in found


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ({"13;43": "warn"}, "'13;43' is neither a code nor a range"),
        ({"64-63": "warn"}, "'64-63' is neither"),
        ({"1-5": "warn", "5-9": "stop"}, "shares Xid 5 with '1-5'"),
        ({"79": "stpo"}, "did you mean 'stop'"),
        ({"79": "sudo reboot"}, "a command is a list"),
        ({"79": {"command": "sudo reboot"}}, "a list of arguments; it runs without a shell"),
        ({"79": None}, "got None"),
    ],
)
def test_bad_actions_are_refused(actions, message):
    with pytest.raises(sw.ConfigError, match=message):
        sw.Xid(actions)


def line(code, gpu="0000:9b:00"):
    return f"[ 5.0] NVRM: Xid (PCI:{gpu}): {code}, pid=1, name=python, detail; rm x\n"


@pytest.fixture
def log():
    Path("kern.log").write_text(line(79))  # From before the run.
    return Path("kern.log")


def append(log, text, xid):
    def do(run):
        with log.open("a") as file:
            file.write(text)
        wait_until(lambda: xid._watcher.waiting)

    return do


def test_a_new_error_stops_the_run_and_the_log_is_left_whole(host, run_dir, log):
    xid = sw.Xid(kernel_log=log)
    host.run(Job(), run_dir, callbacks=[xid, At(3, append(log, line(119) * 40, xid))])

    assert outline(run_dir) == [(3, "xid", "stop")]
    message = incidents(run_dir)[0]["message"]
    assert "Xid 119 on GPU 0000:9b:00" in message and "Reset the GPU" in message
    assert toy.manifest(run_dir)["starts"][0]["end_step"] == 3
    assert log.read_text() == line(79) + line(119) * 40


@pytest.mark.parametrize(("code", "saved"), [(74, ["ep0-ba2", "ep0-ba3"]), (48, ["ep0-ba2"])])
def test_a_state_that_may_be_corrupt_is_not_saved(host, run_dir, log, code, saved):
    xid, saver = sw.Xid(kernel_log=log), sw.CheckpointSaver(save_interval=2)
    host.run(Job(), run_dir, callbacks=[xid, saver, At(3, append(log, line(code), xid))])
    assert toy.checkpoints(run_dir) == saved


def test_save_commands_and_functions_and_the_schedule(run_dir, log, said):
    calls = []
    command = [sys.executable, "-c", "import sys; open('ran', 'w').write(repr(sys.argv[1:]))"]
    actions = {
        "13": [
            "save",
            [*command, "{xid}", "$HOME {gpu}"],
            ["absent"],
            lambda _: 1 / 0,
            calls.append,
        ]
    }
    xid = sw.Xid({**actions, "31": "ignore"}, 5, log)
    toy.train(run_dir, 7, callbacks=[xid, At(2, append(log, line(31) + line(13), xid))])

    assert outline(run_dir) == [(2, "xid", "save")]
    assert toy.checkpoints(run_dir) == ["ep0-ba5"]
    assert Path("ran").read_text() == "['13', '$HOME 0000:9b:00']"
    assert calls == [(13, "0000:9b:00", "detail; rm x", 1, "python")]
    assert said("the command for Xid 13 failed") and said("the function for Xid 13 failed")


def test_a_crash_gets_a_last_scan(run_dir, log):
    def crash(run):
        with log.open("a") as file:
            file.write(line(31).rstrip())
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    calls = []
    with pytest.raises(RuntimeError, match="illegal"):
        toy.train(run_dir, callbacks=[sw.Xid({31: calls.append}, 100, log), At(2, crash)])
    assert [each["kind"] for each in incidents(run_dir)] == ["xid", "crash"]
    assert len(calls) == 1


def test_a_log_is_followed_through_torn_lines_rotation_and_truncation(log):
    def codes_after(text):
        with log.open("a") as file:
            file.write(text)
        return [error.code for error in source.read(is_last=False)]

    source = sources.LogFile(log)
    assert codes_after(line(119)[:40]) == []
    assert codes_after(line(119)[40:]) == [119]
    log.rename("kern.log.1")
    assert codes_after(line(13) * 2) == [13, 13]
    log.write_text("")
    assert codes_after(line(8)) == [8]
    source.close()


def test_dmesg_is_never_given_an_argument(log, monkeypatch):
    Path("dmesg").write_text(f'#!/bin/sh\n[ $# = 0 ] && /bin/cat "{log.absolute()}"\n')
    Path("dmesg").chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(Path.cwd()))
    source = sources.Dmesg()
    log.write_text(line(79) + line(13))
    assert [error.code for error in source.read(is_last=True)] == [13]


def test_nvml_and_the_log_tell_of_one_error_once_and_other_jobs_gpus_only_warn(run_dir, log, nvml):
    def happen(run):
        nvml.events += [(0, 79), (1, 63)]
        wait_until(lambda: len(incidents(run_dir)) == 2)
        append(log, line(63), xid)(run)

    xid = sw.Xid(kernel_log=log)
    toy.train(run_dir, 4, callbacks=[xid, At(2, happen)])

    assert outline(run_dir) == [(2, "xid", "warn")] * 2
    theirs, ours = (each["message"] for each in incidents(run_dir))
    assert "0000:03:00" in theirs and "does not use that GPU" in theirs
    assert "0000:9b:00" in ours and "(rank 0)" in ours
    assert nvml.users == 0


def test_a_schedule_puts_off_the_stop_but_not_the_end_of_saving(run_dir, log):
    xid, saver = sw.Xid(schedule=10, kernel_log=log), sw.CheckpointSaver(save_interval=2)
    toy.train(run_dir, 20, callbacks=[xid, saver, At(4, append(log, line(48), xid))])
    assert toy.checkpoints(run_dir) == ["ep0-ba2"]
    assert toy.manifest(run_dir)["starts"][0]["end_step"] == 10


@pytest.mark.parametrize(("in_use", "action"), [([], "warn"), ([0, 1], "stop")])
def test_a_lost_gpu_is_named_and_counts_if_the_job_uses_it(
    run_dir, log, nvml, monkeypatch, in_use, action
):
    def lose(run):
        nvml.lost = 0
        wait_until(lambda: xid._watcher.waiting)

    xid = sw.Xid(kernel_log=log)
    spread = At(1, lambda _: monkeypatch.setattr(driver, "devices_in_use", lambda: in_use))
    toy.train(run_dir, 4, callbacks=[xid, spread, At(2, lose)])
    assert outline(run_dir) == [(2, "xid", action)]
    assert incidents(run_dir)[0]["evidence"]["gpu"] == "0000:03:00"


def test_nvml_alone_learns_which_recovery_is_needed(run_dir, log, nvml):
    def happen(run):
        nvml.events.append((1, 154))
        wait_until(lambda: xid._watcher.waiting)

    xid = sw.Xid(kernel_log=log)
    toy.train(run_dir, 4, callbacks=[xid, At(2, happen)])
    assert outline(run_dir) == [(2, "xid", "stop")]
    assert "asks for: Drain and Reset" in incidents(run_dir)[0]["message"]


def test_with_neither_source_it_says_so_once(run_dir, nvml, said):
    nvml.missing.add("nvmlDeviceRegisterEvents")
    toy.train(run_dir, callbacks=[sw.Xid(kernel_log="absent")])
    (message,) = said("can read neither")
    assert "absent: No such file" in message and "NVML gives no events" in message
