"""`s3://` against a moto server on loopback."""

import json
import os
import shutil
import threading
import uuid
from collections import Counter

import boto3
import fsspec
import pytest
import s3fs
from botocore.exceptions import EndpointConnectionError
from moto.server import ThreadedMotoServer
from safetensors.torch import load_file

import stepwatch as sw
from stepwatch.checkpoint import save_job
from stepwatch.checkpoint.inspection import verify
from stepwatch.checkpoint.storage import lease, remote
from stepwatch.hosts.common.export import export
from stepwatch.verdict.text import describe_verdict
from tests.gpu.helpers import At
from tests.hosts.ranks.launch import Launch
from tests.support import toy
from tests.support.hosts import HOSTS
from tests.support.hosts.job import Job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": url})
        yield url
    server.stop()


@pytest.fixture
def url(endpoint):
    bucket = uuid.uuid4().hex
    boto3.client("s3", "us-east-1", endpoint_url=endpoint).create_bucket(Bucket=bucket)
    return f"s3://{bucket}/run"


def names(url):
    return sorted(path.rpartition("/")[2] for path in fsspec.filesystem("s3").ls(url, refresh=True))


def saver(url, **arguments):
    return sw.CheckpointSaver(url, **{"filename": "{batch}", "save_interval": 1, **arguments})


@pytest.mark.parametrize("name", ["loop", "huggingface", "lightning"])
def test_a_run_resumes_from_a_bucket_on_a_machine_that_has_nothing_else(name, url, tmp_path):
    host = HOSTS[name]

    def run(name, steps):
        job = Job(steps=steps, dropout=0.2, shuffle=True)
        return host.run(
            job, tmp_path / name, callbacks=[saver(url, num_checkpoints_to_keep=2)]
        ).model

    run("first", 3)
    resumed = run("second", 5)
    assert toy.same_weights(
        resumed, host.run(Job(steps=5, dropout=0.2, shuffle=True), tmp_path / "unbroken").model
    )
    assert list(toy.series(tmp_path / "second", "train/loss")) == [4, 5]
    assert names(url) == ["4", "5", "latest"]
    assert fsspec.filesystem("s3").cat(f"{url}/latest") == b"5"
    assert sw.latest_checkpoint(url).startswith(f"{url}/5")
    assert not list(tmp_path.glob("*/.transfer*"))
    export(url, tmp_path / "out.safetensors")
    assert load_file("out.safetensors")["gain"] == resumed.gain


def test_damage_is_passed_over_and_a_killed_upload_is_cleared(url, run_dir):
    toy.train(run_dir, 2, callbacks=[saver(url)])
    s3 = fsspec.filesystem("s3")
    s3.pipe(
        {
            f"{url}/2/objects.pt": b"",
            f"{url}/9/.stepwatch-unfinished": b"",
            f"{url}/9/stepwatch-rank0.pt": b"",
        }
    )
    assert [(entry.name, bool(damage)) for entry, damage, _ in verify(url)] == [
        ("2", True),
        ("1", False),
    ]
    toy.train(run_dir, 2, callbacks=[saver(url)])
    assert names(url) == ["1", "2", "2-v1", "latest"]
    assert [each["action"] for each in sw.read_incidents(run_dir)] == ["fallback"]


def test_a_live_job_is_refused_and_a_dead_ones_lease_runs_out(url, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0.5)
    with (
        toy.watch(tmp_path / "first", callbacks=[saver(url)])[1],
        pytest.raises(sw.RunFolderError, match="in use"),
    ):
        toy.train(tmp_path / "second", callbacks=[saver(url)])
    fsspec.filesystem("s3").pipe(f"{url}/.stepwatch-lock", b'{"hostname": "gone", "pid": 1}')
    assert toy.train(tmp_path / "second", 1, callbacks=[saver(url)]).clock.step == 1


def test_a_bucket_that_does_not_exist_is_named_before_training(endpoint, run_dir):
    with pytest.raises(sw.CheckpointError, match="cannot use s3://no-such-bucket/run"):
        toy.train(run_dir, callbacks=[saver("s3://no-such-bucket/run")])


@pytest.fixture
def requests(monkeypatch):
    """Counts the calls to S3. While `down` is set, they fail as botocore's do in an outage."""
    calls, call = Counter(), s3fs.S3FileSystem._call_s3

    async def counting(self, method, *args, **kwargs):
        if calls["down"] and (calls["down"] is True or calls["down"] in kwargs.get("Key", "")):
            raise EndpointConnectionError(endpoint_url="the bucket")
        calls[method, kwargs.get("Key")] += 1
        return await call(self, method, *args, **kwargs)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counting)
    monkeypatch.setattr(save_job, "RETRY_WAITS_S", (0,))
    return calls


def await_save():
    for thread in threading.enumerate():
        if thread.name == "stepwatch-save":
            thread.join()


@pytest.mark.parametrize("monitor", [None, "train/loss"])
def test_an_outage_as_a_save_begins_costs_only_that_save(url, run_dir, requests, monitor):
    def switch(run):
        await_save()
        requests["down"] = run.step == 7

    callbacks = [saver(url, save_interval=4, monitor=monitor), At(7, switch), At(10, switch)]
    assert toy.train(run_dir, 12, callbacks=callbacks).clock.step == 12
    (incident,) = sw.read_incidents(run_dir)
    assert incident["action"] == "continue" and "EndpointConnectionError" in incident["message"]
    assert names(url) == ["12", "4", *["8"] * bool(monitor), "latest"]  # 8 might be the best.
    assert "healthy after some trouble" in describe_verdict(run_dir)
    assert not (run_dir / "unsent").exists()


def outage_from(step, requests):
    def begin(run):
        await_save()
        requests["down"] = True

    return At(step, begin)


def end_outage(url, requests):
    requests["down"] = False
    fsspec.filesystem("s3").rm(f"{url}/.stepwatch-lock")  # Instead of waiting for the lease.


@pytest.mark.parametrize("name", ["loop", "huggingface", "lightning"])
def test_a_last_save_that_the_store_did_not_take_is_uploaded_by_the_next_launch(
    name, url, tmp_path, requests
):
    def run(folder, steps, *callbacks):
        job = Job(steps=steps, dropout=0.2, shuffle=True)
        return HOSTS[name].run(job, tmp_path / folder, callbacks=list(callbacks)).model

    with pytest.raises(sw.CheckpointError, match=r"it is kept in .*/unsent/.*/5 "):
        run("run", 5, saver(url, save_interval=2), outage_from(3, requests))
    (kept,) = tmp_path.glob("run/unsent/*/*")
    assert [damage for _, damage, _ in verify(kept)] == [None]
    assert f"it is kept in {kept} " in describe_verdict(tmp_path / "run")
    end_outage(url, requests)
    resumed = run("run", 7, saver(url, save_interval=2))
    assert toy.same_weights(resumed, run("unbroken", 7))
    assert names(url) == ["2", "5", "6", "7", "latest"]
    assert not (tmp_path / "run/unsent").exists()


def test_a_launch_with_no_step_left_still_uploads_and_moves_latest(url, run_dir, requests):
    with pytest.raises(sw.CheckpointError):
        toy.train(run_dir, 4, callbacks=[saver(url, save_interval=2), outage_from(3, requests)])
    end_outage(url, requests)
    toy.train(run_dir, 4, callbacks=[saver(url, save_interval=2)])
    assert fsspec.filesystem("s3").cat(f"{url}/latest") == b"4"


def test_an_unsent_checkpoint_goes_to_no_other_folder_unless_copied(url, run_dir, requests, said):
    with pytest.raises(sw.CheckpointError):
        toy.train(run_dir, 4, callbacks=[saver(url, save_interval=2), outage_from(3, requests)])
    end_outage(url, requests)
    (kept,) = run_dir.glob("unsent/*/4")
    toy.train(run_dir, 1, callbacks=[saver(f"{url}-new")])
    assert names(f"{url}-new") == ["1", "latest"]
    assert said(f"{kept} never reached its save_folder")
    shutil.copytree(kept, run_dir / "checkpoints/4")
    toy.train(run_dir, 5, callbacks=[saver(None)])
    assert said(f"resuming at step 4 from {run_dir}/checkpoints/4. ")


def test_a_new_run_neither_uploads_nor_deletes_an_unsent_checkpoint(url, run_dir, requests):
    with pytest.raises(sw.CheckpointError):
        toy.train(run_dir, 4, callbacks=[saver(url, save_interval=9), outage_from(3, requests)])
    end_outage(url, requests)
    distrust = At(1, lambda run: run.host.checkpoints.distrust(1, "a test says so"))
    toy.train(run_dir, 2, callbacks=[saver(url), distrust], resume=False)
    assert names(url) == ["1", "2", "latest"]
    assert list(run_dir.glob("unsent/*/4"))


def test_a_new_runs_unsent_checkpoint_does_not_replace_an_earlier_runs(url, run_dir, requests):
    run_ids = set()
    for _ in range(2):
        with pytest.raises(sw.CheckpointError):
            callbacks = [saver(url, save_interval=9), outage_from(3, requests)]
            toy.train(run_dir, 4, callbacks=callbacks, resume=False)
        end_outage(url, requests)
        run_ids.add(toy.manifest(run_dir)["run_id"])
    kept = [json.loads(path.read_bytes()) for path in run_dir.glob("unsent/*/*/manifest.json")]
    assert len(kept) == 2 and {each["run_id"] for each in kept} == run_ids


def test_the_best_checkpoint_outlasts_an_outage(url, run_dir, requests):
    class Scoring(sw.Callback):
        def on_step_end(self, run):
            run.log({"score": abs(run.step - 4)})

    def recover(run):
        await_save()
        requests["down"] = False

    saving = saver(url, save_interval=2, monitor="score", num_checkpoints_to_keep=1)
    callbacks = [Scoring(), saving, outage_from(3, requests), At(7, recover)]
    toy.train(run_dir, 10, callbacks=callbacks)
    assert names(url) == ["10", "4", "latest"]
    assert not (run_dir / "unsent").exists()


def test_the_verdict_names_the_folder_that_a_resume_reads(url, run_dir):
    savers = [saver(f"{url}-weights", weights_only=True), saver(url)]
    with pytest.raises(ZeroDivisionError):
        toy.train(run_dir, 4, callbacks=[*savers, At(3, lambda _: 1 / 0)])
    assert f"It looks for a checkpoint in {url}." in describe_verdict(run_dir)


def test_an_unsent_checkpoint_is_not_put_over_a_later_one(url, tmp_path, requests, said):
    with pytest.raises(sw.CheckpointError):
        callbacks = [saver(url, save_interval=2), outage_from(3, requests)]
        toy.train(tmp_path / "first", 5, callbacks=callbacks)
    end_outage(url, requests)
    toy.train(tmp_path / "second", 9, callbacks=[saver(url, save_interval=100)])
    toy.train(tmp_path / "first", 10, callbacks=[saver(url)])
    assert said(f"resuming at step 9 from {url}/9. ")
    assert names(url) == ["10", "2", "9", "latest"]


def test_an_unsent_checkpoint_of_a_distrusted_step_is_dropped(url, run_dir, requests):
    def distrust(run):
        await_save()
        assert list(run_dir.glob("unsent/*/4"))
        requests["down"] = False
        run.host.checkpoints.distrust(3, "a test says so")
        assert not (run_dir / "unsent").exists()
        run.request_stop("that was all")

    callbacks = [saver(url, save_interval=2), outage_from(3, requests), At(5, distrust)]
    assert toy.train(run_dir, 9, callbacks=callbacks).clock.step == 5


def test_a_file_whose_upload_failed_is_sent_with_the_commit(url, run_dir, monkeypatch):
    send, failures = remote.RemoteStore.send, iter(range(2))

    def failing(*args):
        if next(failures, None) is not None:
            raise remote.Unreachable("no answer")
        send(*args)

    monkeypatch.setattr(save_job, "RETRY_WAITS_S", (0,))
    monkeypatch.setattr(remote.RemoteStore, "send", failing)
    toy.train(run_dir, 1, callbacks=[saver(url)])
    assert [damage for _, damage, _ in verify(url)] == [None]
    assert not sw.read_incidents(run_dir)


def test_an_outage_during_a_resume_is_not_taken_for_damage(url, run_dir, requests):
    toy.train(run_dir, 2, callbacks=[saver(url)])
    requests["down"] = "2/objects.pt"
    with pytest.raises(sw.CheckpointError, match=r"cannot read .*/2 \(.*EndpointConnectionError"):
        toy.train(run_dir, 4, callbacks=[saver(url)])


@pytest.mark.parametrize("monitor", [None, "train/loss"])
def test_between_its_first_and_last_step_training_never_asks_the_store(
    url, run_dir, monkeypatch, monitor
):
    """In an outage, each request takes as long as the client's timeouts."""
    askers, call = [], remote._Translating._call

    def noting(*args, **kwargs):
        askers.append(threading.current_thread())
        return call(*args, **kwargs)

    def check(run):
        assert askers and threading.main_thread() not in askers

    monkeypatch.setattr(remote._Translating, "_call", staticmethod(noting))
    saving = saver(url, filename="last", save_interval=2, monitor=monitor)
    callbacks = [saving, At(1, lambda _: askers.clear()), At(11, check)]
    toy.train(run_dir, 12, callbacks=callbacks)
    assert names(url) == ["last", *(f"last-v{n}" for n in range(1, 6)), "latest"]
    assert sw.latest_checkpoint(url) == f"{url}/last-v5"


def test_a_resume_downloads_each_file_once_and_names_its_source(url, run_dir, requests, said):
    toy.train(run_dir, 1, callbacks=[saver(url)])
    toy.train(run_dir, 2, callbacks=[saver(url)])
    assert said(f"resuming at step 1 from {url}/1. ")
    assert requests["get_object", "run/1/__0_0.distcp"] == 1


@pytest.mark.skipif(os.geteuid(), reason="only root can give each rank a disk of its own")
def test_nodes_need_no_shared_disk(endpoint, url, tmp_path):
    launch = Launch(tmp_path, "tests.checkpoint.own_disks", endpoint, url)
    for name in ("loop", "huggingface", "lightning"):
        for rank, result in enumerate(launch.results(name)):
            assert result["resumed"] == result["unbroken"] and result["steps"] == [4, 5]
            assert [each for each in result["sent"] if "stepwatch-rank" in each] == [
                f"stepwatch-rank{rank}.pt"
            ]
            assert result["left"] == []
        assert [damage for _, damage, _ in verify(f"{url}/{name}")] == [None, None]
    for refusal in launch.results("local"):
        assert "rank 1 cannot see what rank 0 writes" in refusal
