"""The `stepwatch` command. Each command imports what it needs, so that `--help` is quick."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from stepwatch.utils.errors import StepwatchError

app = typer.Typer(
    help="Training callbacks that show what a run is doing, for any trainer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except StepwatchError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(1) from None


@app.command()
def demo(
    run_dir: Annotated[Path, typer.Option(metavar="DIR", help="The run folder to write.")] = Path(
        "runs/demo"
    ),
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A text file to train on. By default, Python's help topics."
        ),
    ] = None,
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="The number of steps.")] = 400,
    guards: Annotated[
        bool, typer.Option(help="Turn the guards off to see the faults ruin the run.")
    ] = True,
) -> None:
    """Train a small transformer on real text, while the guards handle three injected faults."""
    from stepwatch.demo.corpus import read_corpus

    with _plain_errors():
        corpus = read_corpus(text)
        from stepwatch.demo.training import run_demo

        run_demo(corpus, run_dir, steps, guards=guards)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="A run folder, or several to compare.")],
    out: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--out",
            metavar="FILE",
            help="The file to write. By default, report.html in the run folder, or "
            "comparison.html in the first of several.",
        ),
    ] = None,
) -> None:
    """Write a report on a run, as one HTML file that opens offline."""
    from stepwatch.report.file import write_report

    with _plain_errors():
        typer.echo(f"Wrote {write_report(runs, out)}")


@app.command()
def serve(
    folders: Annotated[list[Path], typer.Argument(help="Run folders, or folders that hold runs.")],
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to listen on. There is no login.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port. 0 takes a free one.")
    ] = 8765,
) -> None:
    """Serve a list of runs and their reports, which stay current while the runs go on."""
    from stepwatch.report import server

    with _plain_errors(), suppress(KeyboardInterrupt):
        server.serve(folders, host, port, typer.echo)


@app.command()
def status(
    run: Annotated[list[Path], typer.Argument(help="One or more run folders.")],
    follow: Annotated[bool, typer.Option("--follow", help="Update until the runs end.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each update as one line of JSON.")
    ] = False,
    exit_code: Annotated[
        bool,
        typer.Option(
            "--exit-code", help="Exit with 3 if a run needs attention, and with 4 if one failed."
        ),
    ] = False,
) -> None:
    """Say whether runs are alive and healthy, and what to do next."""
    from stepwatch.cli.following import Following

    following = Following(run, lambda error: typer.echo(error, err=True))
    for text in following.updates(follow=follow, as_json=as_json):
        typer.echo(text)
    raise typer.Exit(following.exit_code(by_verdict=exit_code))


@app.command()
def explain(
    run: Annotated[Path, typer.Argument(help="The run folder.")],
    step: Annotated[
        int | None, typer.Option(metavar="N", help="Only the incidents that concern this step.")
    ] = None,
) -> None:
    """Tell each incident: what happened first, the cause, the samples and what to change."""
    from stepwatch.cli import explaining

    with _plain_errors():
        typer.echo(explaining.explain(run, step))


@app.command()
def replay(
    file: Annotated[
        Path,
        typer.Argument(help="A run folder, TensorBoard's event files, or a JSON, CSV or text log."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    step: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The step's column or key. Detected by default."),
    ] = None,
    loss: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The loss's column or key. Detected by default."),
    ] = None,
    grad_norm: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The gradient norm's column or key. Detected by default."
        ),
    ] = None,
    lr: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The learning rate's column or key. Detected by default."
        ),
    ] = None,
    eval_loss: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The evaluation loss's column or key. Detected by default."
        ),
    ] = None,
    run: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The run or rank to read, if the log has several."),
    ] = None,
    pattern: Annotated[
        str | None,
        typer.Option(
            metavar="REGEX",
            help="The lines of a text log, with groups named step, loss, grad_norm, lr, eval_loss.",
        ),
    ] = None,
    objective: Annotated[
        str,
        typer.Option(metavar="NAME", help="auto, supervised, reinforcement or adversarial."),
    ] = "auto",
) -> None:
    """Give a past run's log the guards' alarms, the health checks' findings and a verdict."""
    from stepwatch.api.health import named_objective
    from stepwatch.cli import replaying
    from stepwatch.replay.columns import Columns
    from stepwatch.replay.curves import read_curve
    from stepwatch.replay.formats import run_folder_of
    from stepwatch.replay.review import review

    with _plain_errors():
        named = named_objective(objective)
        columns = Columns(step, loss, grad_norm, lr, eval_loss)
        curve = read_curve(file, columns, pattern=pattern, run=run)
        result = review(curve, named, run_folder_of(file))
    typer.echo((replaying.as_json if as_json else replaying.as_text)(curve, result))


@app.command()
def check(file: Annotated[Path, typer.Argument(help="A YAML or JSON config file.")]) -> None:
    """Check a configuration. This imports the classes that it names."""
    from stepwatch.config.loading import defaults_beside, load_config

    # Find the user's modules as a training script would: in its folder or the working directory.
    sys.path += [str(Path.cwd()), str(file.absolute().parent)]
    with _plain_errors():
        config = load_config(file)
    callbacks = [*defaults_beside(config.callbacks, wanted=config.defaults), *config.callbacks]
    typer.echo(f"{file} is valid.")
    for section, built in (("callbacks", callbacks), ("sinks", config.sinks)):
        names = ["the default"] if built is None else [type(each).__name__ for each in built]
        typer.echo(f"{section}: {', '.join(names) or 'none'}")


@app.command()
def doctor() -> None:
    """Say which diagnostics can work on this machine, and why the others cannot."""
    from stepwatch.cli.doctor import doctor_lines

    typer.echo("\n".join(doctor_lines()))


@app.command("list")
def list_() -> None:
    """Show every callback, sink and schedule with its arguments."""
    from stepwatch.cli.listing import listing

    typer.echo("\n".join(listing()))


@app.command()
def schema() -> None:
    """Print the JSON Schema of a configuration."""
    from stepwatch.config.schema import config_schema

    with _plain_errors():
        typer.echo(json.dumps(config_schema(), indent=2))


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str],
        typer.Argument(help="The training command, after `--`: python, torchrun, accelerate, trl."),
    ],
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A YAML file of callbacks and sinks.")
    ] = None,
    run_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. By default, runs/<the script's name>."),
    ] = None,
) -> None:
    """Watch a training command with no edit. Its signals and its exit code are passed on.

    A trainer is attached to, and any other loop is observed.
    """
    from stepwatch.cli import running

    with _plain_errors():
        running.run(command, config, run_dir)


@app.command(context_settings={"allow_interspersed_args": False})
def rehearse(
    command: Annotated[
        list[str], typer.Argument(help="The training command, after `--`: python or torchrun.")
    ],
    steps: Annotated[
        int, typer.Option(metavar="N", min=2, help="The steps of each run. It saves half way.")
    ] = 40,
    as_json: Annotated[bool, typer.Option("--json", help="Print the outcome as JSON.")] = False,
) -> None:
    """Kill and resume a training script in scratch folders, to prove that its resume is exact.

    Exits with 0 if it is exact, with 1 if it is not, and with 2 if that could not be told.
    """
    from stepwatch.cli import rehearsing

    outcome = rehearsing.rehearse(command, steps, lambda line: typer.echo(line, err=True))
    typer.echo(outcome.as_json() if as_json else outcome.message)
    raise typer.Exit(rehearsing.EXIT_CODES[outcome.verdict])


@app.command()
def verify(
    folder: Annotated[
        str, typer.Argument(help="A run folder, a folder of checkpoints, or a single checkpoint.")
    ],
) -> None:
    """Check every checkpoint against its checksums, and exit with 1 if any is damaged."""
    from stepwatch.checkpoint.inspection import verify

    damaged = 0
    with _plain_errors():
        for (name, manifest, _), damage, suspicion in verify(folder):
            damaged += damage is not None
            if damage or manifest is None:
                typer.echo(f"{name}: DAMAGED: {damage}")
                continue
            notes = ", weights only" * manifest.weights_only + ", weights not finite" * (
                not manifest.healthy
            )
            if suspicion:
                notes += f", suspect: {suspicion}"
            typer.echo(f"{name}: ok (step {manifest.step}{notes})")
    raise typer.Exit(1 if damaged else 0)


@app.command()
def export(
    checkpoint: Annotated[
        str, typer.Argument(help="A checkpoint, or a folder whose newest valid checkpoint is used.")
    ],
    out: Annotated[Path, typer.Argument(help="The .safetensors file to write.")],
) -> None:
    """Write a checkpoint's weights as one safetensors file that loads into the unwrapped model."""
    from stepwatch.hosts.common.export import export

    with _plain_errors():
        typer.echo(f"Wrote {export(checkpoint, out)} tensors to {out}.")
