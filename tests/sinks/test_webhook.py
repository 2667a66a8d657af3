import http.server
import json
import logging
import threading
from pathlib import Path

import pytest

import stepwatch as sw
from stepwatch.api.sink import RunInfo
from stepwatch.config.loading import load_config
from stepwatch.report.file import write_report
from stepwatch.sinks import webhook
from tests.gpu.helpers import At
from tests.support import toy
from tests.support.processes import free_port, wait_until

SECRET = "T0000/B0000/hush-hush"


@pytest.fixture
def slack(monkeypatch):
    """A server that notes each post, and answers with `answers` and then with 200."""
    monkeypatch.setattr(webhook, "_MIN_GAP_S", 0.01)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Content-Type"] == "application/json"
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.is_awake.wait()
            self.send_response(server.answers.pop(0) if server.answers else 200)
            self.send_header("Retry-After", "0")
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.answers, server.is_awake = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/services/{SECRET}"
        server.is_awake.set()
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.is_awake.set()
        server.shutdown()


def spike(step, message="it jumped"):
    return At(step, lambda run: run.report("spike", message, action="skip"))


def test_an_incident_is_posted_as_text_that_calls_nobody(run_dir, slack):
    callbacks = [spike(2, "<!channel> & so on"), At(3, lambda run: run.report("xid", "no"))]
    toy.train(
        run_dir, run_name="gpt", callbacks=callbacks, sinks=[sw.Webhook(slack.url, ["spike"])]
    )
    text = "stepwatch, run gpt\nspike at step 2 (skip): &lt;!channel&gt; &amp; so on"
    assert slack.posts == [{"text": text}]


def test_a_flood_shares_one_message_but_an_ending_does_not_wait(run_dir, slack):
    callbacks = [spike(1), At(2, lambda _: wait_until(lambda: slack.posts))]
    callbacks += [
        *map(spike, range(3, 40)),
        At(40, lambda run: run.report("hang", "", action="abort")),
    ]
    callbacks.append(At(41, lambda _: wait_until(lambda: len(slack.posts) == 2)))
    toy.train(run_dir, 41, callbacks=callbacks, sinks=[sw.Webhook(slack.url)], defaults=False)
    lines = slack.posts[1]["text"].splitlines()
    assert len(slack.posts) == 2 and lines[1].startswith("33 earlier") and "hang at" in lines[-1]


@pytest.mark.parametrize(
    ("answers", "posts", "fault"),
    [([429, 503], 3, None), ([500] * 9, 4, "500, after 4"), ([404], 1, "404"), ([302], 1, "302")],
)
def test_retries_are_bounded(run_dir, slack, said, answers, posts, fault):
    slack.answers += answers
    toy.train(run_dir, callbacks=[spike(2)], sinks=[sw.Webhook(slack.url)])
    assert len(slack.posts) == posts
    assert [fault in each for each in said("Webhook failed")] == [True] * bool(fault)


def test_training_ends_while_the_server_does_not_answer(run_dir, slack, said):
    slack.is_awake.clear()
    sink = sw.Webhook(slack.url, timeout=0.2, retries=1)
    toy.train(run_dir, callbacks=[spike(1)], sinks=[sink])
    assert len(sw.read_metrics(run_dir)) == 6 and len(slack.posts) == 2
    assert said("could not be reached (TimeoutError)")


def test_of_the_other_ranks_only_the_first_posts(run_dir, slack):
    (run_dir / "ranks").mkdir(parents=True)
    for rank in (3, 1, 2):
        sink = sw.Webhook(slack.url, min_interval="1000d")
        sink.open(RunInfo("gpt", run_dir, 0, None, False, rank))
        sink.write_incident(sw.Incident(5, 0, "crash", rank, "raise", "gone", {}))
        sink.close()
    assert [each["text"].splitlines()[1] for each in slack.posts] == [
        "crash at step 5, rank 3 (raise): gone"
    ]


class Own(sw.Sink):
    api_key: str
    database: str


@pytest.mark.parametrize("from_environment", [False, True])
def test_no_secret_reaches_a_file_or_a_log(run_dir, slack, caplog, monkeypatch, from_environment):
    url = f"http://127.0.0.1:{free_port()}/services/{SECRET}"
    monkeypatch.setenv("STEPWATCH_WEBHOOK_URL", url)
    caplog.set_level(logging.DEBUG)
    sinks = [sw.Webhook(None if from_environment else url), Own("hush", "db://me:hush@localhost")]
    _, watch = toy.watch(run_dir, sinks=sinks)
    with pytest.raises(ValueError, match="hush"), watch:
        raise ValueError(f"cannot use {url}")
    write_report([run_dir])
    written = [path.read_text() for path in run_dir.iterdir()]
    assert "Webhook failed" in caplog.text and "cannot use" in (run_dir / "report.html").read_text()
    assert not [text for text in [*written, caplog.text, repr(sinks[0])] if "hush" in text]


@pytest.mark.parametrize(
    "entry",
    [
        "webhook: {url: 'localhost/hush'}",
        "webhook: {}",
        "{webhook: , url: '{}'}",
        "webhook: '{}'",
        "webhook: {url: ['{}']}",
        "webhook: {kinds: '{}'}",
    ],
)
def test_a_faulty_configuration_does_not_quote_the_address(entry):
    entry = entry.replace("'{}'", "'https://localhost/hush'")
    Path("a.yaml").write_text(f"sinks:\n  - {entry}\n")
    with pytest.raises(sw.ConfigError, match=r"a\.yaml:2") as error:
        load_config("a.yaml")
    assert "hush" not in str(error.value)
