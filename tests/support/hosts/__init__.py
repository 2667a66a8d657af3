"""Each host's way to run a `Job`: `run(job, run_dir, **stepwatch_arguments)`."""

from tests.support.hosts import huggingface, lightning, loop

TRAINERS = {"huggingface": huggingface, "lightning": lightning}
HOSTS = {"loop": loop, **TRAINERS}
