"""A `Job` in one process, on whole batches, in float64, without stepwatch."""

import math

import pytest
import torch
from torch.utils.data import DataLoader

import stepwatch as sw
from tests.support.hosts.job import TinyLM, dataset
from tests.support.toy import norm64


def expected_rows(job):
    model = TinyLM().double()
    optimizer, scheduler = job.optimizer(model)
    rows, tokens = [], 0
    for batch in (list(DataLoader(dataset(), 8)) * job.steps)[: job.steps]:
        loss = model(**batch)["loss"]
        loss.backward()
        norms = {f"grad_norm/{name}": norm64([p.grad]) for name, p in model.named_parameters()}
        total = math.hypot(*norms.values())
        tokens += int(batch["attention_mask"].sum())
        rows.append(
            {
                "train/loss": loss.item(),
                "grad/norm": total,
                "grad/clipped": float(total > (job.clip or math.inf)),
                "lr/group0": scheduler.get_last_lr()[0],
                "train/samples": 8 * (len(rows) + 1),
                "train/tokens": tokens,
                **norms,
            }
        )
        if job.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return rows


def comparable_rows(run_dir):
    keys = ("train/", "grad/norm", "grad/clipped", "grad_norm/", "lr/")
    return [
        {k: v for k, v in row.items() if k.startswith(keys) and k != "grad/norm_after_clip"}
        for row in sw.read_metrics(run_dir)
    ]


def assert_rows(run_dir, expected, rel=1e-5, unknown=()):
    expected = [{key: row[key] for key in row if key not in unknown} for row in expected]
    assert comparable_rows(run_dir) == [
        pytest.approx(row, rel=rel, abs=rel / 10) for row in expected
    ]
