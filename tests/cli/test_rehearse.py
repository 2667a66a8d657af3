import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stepwatch.cli import app
from tests.support.processes import environment, free_port

pytestmark = [pytest.mark.slow, pytest.mark.external]

SCRIPT = Path(__file__).with_name("rehearsed.py")


def rehearse(*command):
    arguments = ["rehearse", "--steps", "10", "--json", "--", sys.executable, *map(str, command)]
    result = CliRunner().invoke(app, arguments, env=environment())
    return result.exit_code, json.loads(result.stdout)


def test_an_exact_resume_is_proved_under_torchrun_and_no_file_is_touched():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    code, outcome = rehearse(*launcher, f"--master-port={free_port()}", SCRIPT, "none")
    assert (code, outcome["exact"], outcome["verified_steps"]) == (0, True, 5)
    assert "bit for bit" in outcome["message"]
    assert list(Path().iterdir()) == []


def test_a_wrong_resume_is_told():
    code, outcome = rehearse(SCRIPT, "own_generator")
    assert (code, outcome["is_reproducible"], outcome["differs"]) == (1, True, ["loss"])
    assert "in step 6" in outcome["message"]


def test_a_script_that_is_not_reproducible_is_not_blamed_on_its_resume():
    code, outcome = rehearse(SCRIPT, "unseeded")
    assert (code, outcome["exact"], outcome["is_reproducible"]) == (2, None, False)


def test_a_command_that_does_not_train_is_shown_with_its_output():
    code, outcome = rehearse("-c", "raise SystemExit('no such data')")
    assert code == 2
    assert "ended with code 1:\nno such data" in outcome["message"]
