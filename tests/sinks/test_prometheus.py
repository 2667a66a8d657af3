import math
import socket
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import stepwatch as sw
from tests.support import toy
from tests.support.processes import free_port, wait_until


def scrape(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}


def test_a_scrape_gives_the_latest_values_on_loopback_only(run_dir):
    port, seen = free_port(), {}

    class Scraper(sw.Callback):
        critical = True

        def on_step_end(self, run):
            run.log({'odd "\n': math.inf})
            run.report("spike", "it jumped", action="warn")

        def on_stage_end(self, run):
            def is_complete():
                seen.update(scrape(port))
                return seen.get(("stepwatch_incidents_total", "a", "spike", "warn")) == 6

            wait_until(
                lambda: sink._server and is_complete() and seen.get(("stepwatch_step", "a")) == 6
            )
            sockets = psutil.Process().net_connections()
            assert {each.laddr.ip for each in sockets if each.laddr.port == port} == {"127.0.0.1"}

    sink = sw.Prometheus(port)
    toy.train(run_dir, run_name="a", callbacks=[Scraper()], sinks=[sink])
    assert seen["stepwatch_metric", "a", "train/loss"] == toy.series(run_dir, "train/loss")[6]
    assert seen["stepwatch_metric", "a", 'odd "\n'] == math.inf
    with pytest.raises(OSError, match="refused"):
        scrape(port)


def test_a_port_that_is_taken_costs_a_warning(run_dir, said):
    with socket.create_server(("127.0.0.1", 0)) as other:
        toy.train(run_dir, sinks=[sw.Prometheus(other.getsockname()[1])])
    assert said("Prometheus failed") and len(sw.read_metrics(run_dir)) == 6
