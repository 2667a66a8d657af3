"""One small training job, run by each host."""

from types import SimpleNamespace

from tests.support import toy


class Loop:
    model = toy.Regressor

    def __call__(self, run_dir, *, steps, checkpoint=None, **options):
        watch = toy.train(run_dir, steps, state=checkpoint, **options)
        return SimpleNamespace(checkpoint=watch.state_dict())


HOSTS = {"loop": Loop()}
