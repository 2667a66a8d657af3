"""Subclasses that users could write with the first release still mean the same."""

import pydoc

import pydantic
import pytest

import stepwatch as sw
from tests.support import toy
from tests.support.faults import BadLoss


def test_a_required_field_may_follow_one_with_a_default():
    class Own(sw.GradMonitor):
        limit: float = pydantic.Field(gt=0)

    assert Own(limit=2).limit == 2


def test_default_factories_of_every_kind_work():
    @pydantic.dataclasses.dataclass
    class Decorated(sw.Callback):
        keys: list[str] = pydantic.Field(default_factory=list)

    class Derived(sw.Callback):
        low: int = 1
        high: int = pydantic.Field(default_factory=lambda given: 2 * given["low"])

    assert (Decorated().keys, Derived(4).high) == ([], 8)
    assert "Derived(low=1, high=" in pydoc.plain(pydoc.render_doc(Derived))


def test_a_field_with_the_name_of_a_later_hook_is_no_hook(run_dir):
    class Own(sw.Callback):
        critical = True

        on_checkpoint: bool = True
        on_finish: object = None

        def on_close(self, run):
            self.on_finish(run.step)

    calls = []
    toy.train(run_dir, callbacks=[Own(on_finish=calls.append), sw.CheckpointSaver()])
    assert calls == [6]


@pytest.mark.parametrize("guard", [sw.NonFiniteGuard, sw.SpikeGuard])
def test_a_guard_may_list_needs_of_its_own(run_dir, guard):
    own = type("Own", (guard,), {"needs": ("statistics", "updates", "learning_rates")})()
    toy.train(run_dir, 3, callbacks=[own, BadLoss([3])], defaults=False)
    assert toy.values(run_dir, "guard/skipped") == [0, 0, guard is sw.NonFiniteGuard]


@pytest.mark.parametrize(("comment", "encoding"), [("あ。", "shift_jis"), ("grün", "cp850")])
def test_a_comment_in_another_code_page_is_harmless(run_dir, tmp_path, comment, encoding):
    (path := tmp_path / "config.yaml").write_bytes(f"# {comment}\ndefaults: false".encode(encoding))
    toy.train(run_dir, config=path)
    assert toy.manifest(run_dir)["starts"][0]["callbacks"] == {}
