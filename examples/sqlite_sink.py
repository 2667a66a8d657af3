"""A sink that stores metrics and incidents in an SQLite file in the run folder.

    python examples/sqlite_sink.py

It trains for a few seconds and writes runs/sqlite_sink/metrics.db. Kill it and run it again: it
resumes, and the file holds each step once. To train from scratch, delete runs/sqlite_sink.
"""

import json
import sqlite3

import torch
from torch import nn

import stepwatch as sw

SCHEMA = """
CREATE TABLE IF NOT EXISTS metrics (run, step, time, key, value, UNIQUE (run, step, key));
CREATE TABLE IF NOT EXISTS incidents (run, step, time, kind, rank, action, message, evidence,
    UNIQUE (run, step, kind, rank, message));
"""


class SQLite(sw.Sink):
    """Fills the tables `metrics` and `incidents`. SQLite stores a NaN as NULL."""

    filename: str = "metrics.db"
    """Its name in the run folder. Runs that reuse the folder differ in the column `run`."""

    def __post_init__(self):
        self.db = None

    def open(self, run):
        # Connect here: every method runs on the sink's own thread, as sqlite3 requires.
        self.id = run.run_id
        self.db = sqlite3.connect(run.folder / self.filename)
        self.db.executescript(SCHEMA)
        # A resumed run repeats the steps after its checkpoint, so forget their first attempt.
        self.db.execute("DELETE FROM metrics WHERE run = ? AND step > ?", (self.id, run.first_step))
        if run.continues:  # Rows still queued at a kill are not sent again: use the run folder's.
            for row in sw.read_metrics(run.folder):
                if row["step"] <= run.first_step:
                    self.write(sw.Row(row.pop("step"), row.pop("time"), row))
            for incident in sw.read_incidents(run.folder):
                self.write_incident(sw.Incident(**incident))
        self.db.commit()

    def write(self, row):
        # A step can have several rows, and the later values win.
        values = [(self.id, row.step, row.time, *item) for item in row.metrics.items()]
        self.db.executemany("REPLACE INTO metrics VALUES (?, ?, ?, ?, ?)", values)

    def write_incident(self, incident):
        where = (self.id, incident.step, incident.time, incident.kind, incident.rank)
        what = (incident.action, incident.message, json.dumps(incident.evidence))
        self.db.execute("REPLACE INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?, ?)", where + what)

    def flush(self):
        self.db.commit()

    def close(self):
        if self.db:  # `close` is also called after `open` has failed.
            self.db.commit()
            self.db.close()
            self.db = None


if __name__ == "__main__":
    torch.manual_seed(0)
    data = [(point, int(point.norm() < 1.2)) for point in torch.randn(2048, 2)]
    loader = torch.utils.data.DataLoader(data, batch_size=64, shuffle=True)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    sinks = [SQLite(), sw.Console()]  # `sinks=` replaces the default console.
    with sw.Watch(model, optimizer, callbacks=[sw.CheckpointSaver()], sinks=sinks) as watch:
        for x, y in watch.batches(loader, epochs=5):
            loss = nn.functional.cross_entropy(model(x), y)
            watch.backward(loss * torch.nan if watch.clock.step == 49 else loss)  # an incident
            watch.step()

    db = sqlite3.connect(watch.run_dir / "metrics.db")
    print("steps:", *db.execute("SELECT count(*) FROM metrics WHERE key = 'train/loss'").fetchone())
    print("incidents:", db.execute("SELECT step, kind, action FROM incidents").fetchall())
    db.close()
