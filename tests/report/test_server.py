"""`stepwatch serve` as a real process, asked by a real HTTP client."""

import http.client
import json
import re
import shutil
from urllib.parse import quote, urlsplit

import psutil
import pytest
from typer.testing import CliRunner

from stepwatch.cli import app
from tests.report.runs import made_up, served

pytestmark = pytest.mark.slow
SECRET = [{"step": 1, "secret": 424242.0}]


def ask(address, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(address).netloc)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_it_only_reads_and_only_the_runs(tmp_path):
    root, outside = tmp_path / "runs", made_up(tmp_path / "outside", SECRET)
    for name in ("a", "deep/b", "a/trials/001", "a/earlier/001", "linked_rows"):
        made_up(root / name, [{"step": 1, "train/loss": 1.0}])
    made_up(root / "newer", [], format_version=99)
    (root / "linked").symlink_to(outside)
    (root / "linked_rows/metrics.jsonl").unlink()
    (root / "linked_rows/metrics.jsonl").symlink_to(outside / "metrics.jsonl")
    before = {each: each.stat().st_mtime_ns for each in root.rglob("*")}
    with served(root) as (address, server):
        listening = psutil.Process(server.pid).net_connections()
        assert [each.laddr.ip for each in listening] == ["127.0.0.1"]
        _, page = ask(address, "/")
        assert re.findall(r'name="run" value="(.*?)"', page) == ["a", "a/trials/001", "deep/b"]
        assert "Upgrade stepwatch" in page and "leads out of its run folder" in page
        for name in ("../outside", "a/../../outside", str(outside), "linked", "linked_rows", "\0"):
            for route in ("report", "report.json"):
                status, text = ask(address, f"/{route}?run={quote(name)}")
                assert status in (404, 409) and "secret" not in text
        for path in ("/a/run.json", "/../outside/metrics.jsonl", "/plotly.js/../a/run.json"):
            assert ask(address, path)[0] == 404
        for query in ("", "run=a&from=1", "run=a&from=x&to=nan"):
            assert ask(address, f"/report.json?{query}")[0] == 400
        assert {ask(address, "/report?run=a", each)[0] for each in ("POST", "PUT", "DELETE")} == {
            405
        }
        assert ask(address, "/", Host="rebound.invalid")[0] == 400
        assert ask(address, "/report?run=a&run=deep/b")[0] == 200
        assert {each: each.stat().st_mtime_ns for each in root.rglob("*")} == before
        libraries = [each.path for each in psutil.Process(server.pid).memory_maps()]
        assert libraries and not any("libtorch" in each for each in libraries)

        port = str(urlsplit(address).port)
        result = CliRunner().invoke(app, ["serve", str(root), "--port", port])
        assert result.exit_code == 1 and "--port" in result.output
        shutil.rmtree(root / "deep")
        assert "is not a folder" in ask(address, "/report.json?run=deep/b")[1]


def test_a_zoom_gets_every_step_of_a_long_run(run_dir):
    made_up(run_dir, [{"step": n, "train/loss": n % 7} for n in range(1, 30_001)])
    with served(run_dir) as (address, _):
        path = "/report.json?run=run&chart=loss"
        while (whole := json.loads(ask(address, path)[1]))["is_reading"]:
            pass
        (zoomed,) = json.loads(ask(address, f"{path}&from=20000&to=21000")[1])["lines"]["loss"]
    assert len(whole["lines"]["loss"][0]["from"]) <= 1024
    assert (zoomed["x"], zoomed["y"]) == (
        steps := list(range(20_000, 21_001)),
        [n % 7 for n in steps],
    )
