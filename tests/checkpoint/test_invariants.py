"""The invariants that `checkpoint/retention.py` states, under any sequence of faults."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.checkpoint.faulty_launch import KILLED, Folder, Orders, Script, launch
from tests.support import toy
from tests.support.faults import incidents

pytestmark = pytest.mark.slow

SCRIPTS = st.builds(
    Script,
    save_every=st.integers(1, 4),
    keep=st.integers(1, 2),
    scores=st.lists(st.none() | st.integers(0, 9), min_size=4, max_size=22).map(
        lambda scores: [scores[0], 9, *scores[1:]]
    ),
    saves_before_scoring=st.booleans(),
)
STEPS, SOME_STEP = st.integers(1, 9), st.none() | st.integers(2, 6)
OPERATIONS = st.integers(1, 90)


class CheckpointFolder(RuleBasedStateMachine):
    @initialize(script=SCRIPTS)
    def start(self, script):
        self.script, self.folder = script, Folder(Path(tempfile.mkdtemp(dir=Path.cwd()), "run"))
        self.trains(3, None)

    @rule(steps=STEPS, diverges_at=SOME_STEP)
    def trains(self, steps, diverges_at):
        code, best = launch(self.folder, self.script, Orders(steps, diverges_at))
        assert code == 0
        self.folder.check()
        assert self.folder.best.value <= best or best >= 100

    @rule(diverges_at=SOME_STEP, sigterm_at=st.integers(1, 7))
    def is_preempted(self, diverges_at, sigterm_at):
        assert launch(self.folder, self.script, Orders(9, diverges_at, sigterm_at))[0] == 143

    @rule(diverges_at=SOME_STEP, operation=OPERATIONS)
    def is_killed(self, diverges_at, operation):
        orders = Orders(9, diverges_at, killed_at_operation=operation)
        assert launch(self.folder, self.script, orders)[0] in (0, KILLED)

    @rule(diverges_at=SOME_STEP, first=OPERATIONS, count=st.sampled_from([1, 3, 8, 1000]))
    def fails_to_write(self, diverges_at, first, count):
        orders = Orders(9, diverges_at, failing_operations=range(first, first + count))
        assert launch(self.folder, self.script, orders)[0] in (0, 1)

    @invariant()
    def holds(self):
        self.folder.check()

    def teardown(self):
        if not hasattr(self, "folder"):
            return
        self.trains(4 + 2 * self.script.save_every + 1, None)
        store = self.folder.store
        trusted = [n for n in toy.checkpoints(self.folder.run_dir) if not store.suspicion(n)]
        assert len(trusted) <= self.script.keep + 1
        assert not list(store.root.glob(".stepwatch-*-*"))
        shutil.rmtree(self.folder.run_dir.parent)


# For a longer search, set INVARIANT_RUNS and INVARIANT_SEED.
TestCheckpointFolder = seed(os.environ.get("INVARIANT_SEED", "0"))(CheckpointFolder).TestCase
TestCheckpointFolder.settings = settings(
    max_examples=int(os.environ.get("INVARIANT_RUNS", "5")),
    stateful_step_count=6,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # Shrinking would take thousands of launches.
    suppress_health_check=list(HealthCheck),
)


def test_a_sigterm_early_in_a_divergence_leaves_the_clean_checkpoint(run_dir):
    folder, script = Folder(run_dir), Script(4, 1, [None], False)
    assert launch(folder, script, Orders(9, diverges_at=7, sigterm_at=8))[0] == 143
    assert toy.checkpoints(run_dir) == ["ep0-ba4", "ep1-ba8"]
    assert launch(folder, script, Orders(3))[0] == 0
    (rollback,) = incidents(run_dir, "rollback")
    assert (rollback["step"], rollback["evidence"]["restored_step"]) == (10, 4)
