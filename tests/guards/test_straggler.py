import pytest

import stepwatch as sw
from tests.support import toy
from tests.support.faults import incidents, outline


@pytest.mark.parametrize(
    ("wait_s", "expected"),
    [
        (lambda index: 0.3, [(31, "straggler", "warn")]),
        (lambda index: 2.0 * (index % 4 == 0), [(31, "straggler", "warn")]),
        (lambda index: 0.1, []),
        (lambda index: 60.0 * (index % 10 == 0), []),
        (lambda index: 5.0 * (20 < index < 35), []),
    ],
    ids=["always", "every fourth batch", "a little", "single stalls", "for a while"],
)
def test_one_rank_that_lastingly_waits_for_data_is_told_so_once(
    run_dir, fake_time, wait_s, expected
):
    def loader():
        for index, batch in enumerate(toy.batches(100)):
            fake_time.sleep(wait_s(index))
            yield batch

    model, watch = toy.watch(run_dir, callbacks=[sw.StragglerDetector()])
    with watch:
        for batch in watch.batches(loader()):
            fake_time.sleep(0.6)
            watch.backward(model(*batch))
            watch.step()
            fake_time.sleep(0.1)
            with watch.evaluating():
                fake_time.sleep(50)

    assert outline(run_dir) == expected
    assert toy.values(run_dir, "rank0/compute_s") == pytest.approx([0.7] * 9)
    assert all("starved of data" in each["message"] for each in incidents(run_dir))
