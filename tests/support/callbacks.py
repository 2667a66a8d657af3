"""Callbacks and sinks that the tests observe runs with."""

import stepwatch as sw


class Trace(sw.Callback):
    """Notes the hooks of stages, epochs and steps as (name, stage, step)."""

    def __post_init__(self):
        self.events = []

    def names(self, *, without=("metrics",)):
        return [name for name, _, _ in self.events if name not in without]

    def steps(self, name):
        return [step for each, _, step in self.events if each == name]


def _noting(name):
    return lambda self, run, *args: self.events.append((name, run.stage, run.step))


TRACED = (
    *("start", "stage_start", "epoch_start", "step_start", "batch_start", "loss", "batch_end"),
    *("gradients", "before_update", "after_update", "step_end", "metrics", "rollback", "save"),
    *("epoch_end", "stage_end", "close"),
)
for _name in TRACED:
    setattr(Trace, f"on_{_name}", _noting(_name))


class Ask(sw.Callback):
    """Makes one request, in one hook of one step, on one rank."""

    request: str
    step: int
    hook: str = "on_gradients"
    rank: int = 0

    def _ask(self, run, hook):
        if (hook, run.step, run.rank) == (self.hook, self.step, self.rank):
            getattr(run, f"request_{self.request}")("a test asked")

    def on_batch_start(self, run, batch):
        self._ask(run, "on_batch_start")

    def on_gradients(self, run):
        self._ask(run, "on_gradients")

    def on_step_end(self, run):
        self._ask(run, "on_step_end")


class Due(sw.Callback):
    """Notes the steps that a schedule picks, and remembers them across a resume."""

    when: sw.When

    def __post_init__(self):
        self.steps = []

    def on_step_end(self, run):
        if run.due(self.when):
            self.steps.append(run.step)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Heard(sw.Callback):
    """Notes what `on_metrics` gets, and in which step."""

    def __post_init__(self):
        self.rows = []

    def on_metrics(self, run, step, metrics):
        self.rows.append((step, run.step, dict(metrics)))


class Keep(sw.Sink):
    def __post_init__(self):
        self.rows, self.incidents = [], []

    def write(self, row):
        self.rows.append(row)

    def write_incident(self, incident):
        self.incidents.append(incident)
