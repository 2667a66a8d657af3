"""Kills a training job with SIGKILL at random moments, and starts it again each time.

After every kill, each checkpoint must verify, one with sound weights must be left to resume from,
and the best score must still have its checkpoint. A calm job must also end with the weights of one
that was never killed. A troubled job has its weights wrecked regularly, and must roll back.
"""

import argparse
import collections
import logging
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

import stepwatch as sw
from stepwatch.checkpoint.storage.locations import open_store
from stepwatch.demo.model import VOCABULARY, ByteTransformer
from stepwatch.hosts.common.export import export

# Each job is forked from a server that has imported these, or imports would be most of the drill.
PRELOADED = [
    "__main__",
    "torch._dynamo",
    "stepwatch.hosts.loop.watch",
    "stepwatch.hosts.loop.saved_objects",
    "stepwatch.backends.torch.state.staging",
]
WRECK_EVERY, SCORE_EVERY = 70, 4


class Wreck(sw.Callback):
    """Ruins the weights, and marks them so that the drill can tell which checkpoints are sound."""

    critical = True

    @torch.no_grad()
    def on_after_update(self, run):
        if run.step % WRECK_EVERY == 0:
            run.model.is_wrecked.fill_(1)
            for parameter in run.model.parameters():
                parameter.mul_(-6)


def job(run_dir, steps, is_troubled, device, started, trained):
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = ByteTransformer(layers=2, width=64, context=32)
    model.blocks.insert(1, torch.nn.Dropout(0.1))
    model.register_buffer("is_wrecked", torch.zeros(()))
    optimizer = torch.optim.AdamW(model.to(device).parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    text = torch.randint(VOCABULARY, (56, 33)).to(device)
    loader = DataLoader(TensorDataset(text[:, :-1], text[:, 1:]), batch_size=4, shuffle=True)
    saver = sw.CheckpointSaver(save_interval=3, num_checkpoints_to_keep=2, monitor="eval/score")
    trouble = [Wreck(), sw.Rollback(every=20, max_rollbacks=10**6)] if is_troubled else []
    options = {"callbacks": [saver, *trouble], "sinks": [], "run_dir": run_dir}
    started.send(None)
    with sw.Watch(model, optimizer, scheduler=scheduler, accumulate=2, **options) as watch:
        for batch in watch.batches(loader, steps=steps):
            watch.backward(model(*batch))
            watch.step()
            step = watch.clock.step
            if step % SCORE_EVERY == 0 and step != trained.value:
                # Noise on a slow trend, so that the best is usually old and yet keeps changing.
                score = random.Random(step).random() - step / 500 + 100 * model.is_wrecked
                with watch.evaluating():
                    watch.log({"score": score})
            trained.value = step
    torch.save(model.state_dict(), run_dir / "final.pt")


def launch(context, run_dir, steps, is_troubled, device, kill_after_s=None):
    """Returns the last step that the job completed."""
    ours, theirs = context.Pipe()
    trained = context.RawValue("q", 0)
    arguments = (run_dir, steps, is_troubled, device, theirs, trained)
    process = context.Process(target=job, args=arguments)
    process.start()
    theirs.close()
    ours.recv()
    if kill_after_s is not None:
        time.sleep(kill_after_s)
        os.kill(process.pid, signal.SIGKILL)
    process.join()
    if process.exitcode != (0 if kill_after_s is None else -signal.SIGKILL):
        sys.exit(f"the job ended with {process.exitcode}")
    return trained.value


class Audit:
    """Looks at the checkpoint folder after each kill."""

    def __init__(self, run_dir):
        self.store, self._weights = open_store(run_dir / "checkpoints"), run_dir.with_suffix(".st")
        self.faults = collections.Counter(
            damaged=0, no_sound_checkpoint=0, best_lost=0, went_back=0
        )
        self.in_saves = self.new_bests = self.most_kept = self._newest = 0
        self._best = math.inf

    def look(self):
        store = self.store
        self.in_saves += any(store.root.glob(".stepwatch-*-*"))
        entries = store.entries()
        self.most_kept = max(self.most_kept, len(entries))
        self.faults["damaged"] += any(map(store.damage, entries))
        self.faults["no_sound_checkpoint"] += bool(self._newest) and not any(
            map(self._is_sound, entries)
        )
        newest = max((each.manifest.sequence for each in entries), default=0)
        self.faults["went_back"] += newest < self._newest
        scores = [score for each in entries for score in store.scores(each.name).values()]
        best = min(scores, default=math.inf)
        self.faults["best_lost"] += best > self._best
        self.new_bests += best < self._best
        self._newest, self._best = newest, best

    def _is_sound(self, entry):
        if not self.store.is_usable(entry):
            return False
        export(self.store.location(entry.name), self._weights)
        return not load_file(self._weights)["is_wrecked"]


def drill(context, folder, kills, is_troubled, args):
    """Returns whether anything went wrong."""
    chance, killed = random.Random(args.seed), folder / "killed"
    audit, furthest = Audit(killed), 0
    for _ in range(kills):
        after_s = chance.uniform(0, args.longest_life)
        furthest = max(furthest, launch(context, killed, 10**9, is_troubled, args.device, after_s))
        audit.look()

    # Far enough from a wreck for its rollback to be over.
    total = (furthest // WRECK_EVERY + 2) * WRECK_EVERY - 1 if is_troubled else furthest + 5
    launch(context, killed, total, is_troubled, args.device)
    audit.look()
    final, faults = torch.load(killed / "final.pt"), audit.faults
    incidents = sw.read_incidents(killed)
    differs = [each["evidence"]["differs"] for each in incidents if each["kind"] == "resume"]
    lost_snapshots = differs.count(["rollback snapshot"])
    faults["steps_without_a_row"] = total - len(sw.read_metrics(killed))
    faults["other_resume_incidents"] = len(differs) - lost_snapshots
    if is_troubled:
        faults["final_weights_wrecked"] = int(final["is_wrecked"])
    else:
        launch(context, folder / "unbroken", total, False, args.device)
        unbroken = torch.load(folder / "unbroken/final.pt")
        faults["final_weights_differ"] = sum(not torch.equal(final[k], unbroken[k]) for k in final)

    rollbacks = sum(each["kind"] == "rollback" for each in incidents)
    print(f"{'troubled' if is_troubled else 'calm'} job: {kills} kills over {total} steps")
    print(f"  {audit.in_saves} kills during a save, {audit.new_bests} new bests")
    print(f"  at most {audit.most_kept} checkpoints at a time")
    print(
        f"  {rollbacks} rollbacks, {lost_snapshots} of them told of a snapshot that a kill had lost"
    )
    for name, count in faults.items():
        print(f"  {name.replace('_', ' ')}: {count}", flush=True)
    return any(faults.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="of the calm job")
    parser.add_argument("--troubled-kills", type=int, default=1000)
    parser.add_argument("--longest-life", type=float, default=0.8, help="of a launch, in seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)

    failed = False
    for kills, is_troubled in ((args.kills, False), (args.troubled_kills, True)):
        if kills:
            with tempfile.TemporaryDirectory() as folder:
                failed |= drill(context, Path(folder), kills, is_troubled, args)
    return failed


if __name__ == "__main__":
    sys.exit(main())
