"""Writes the report as one self-contained HTML file."""

import html
import os
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from stepwatch.report.digest import Digest
from stepwatch.report.page import TITLE_END, Page
from stepwatch.run_folder import layout
from stepwatch.utils.errors import StepwatchError
from stepwatch.utils.files import atomic_write
from stepwatch.verdict.glance import names_of

_HEAD_BYTES = 1 << 16
_PROGRESS_S = 0.5


class _Report(type(Path())):  # type: ignore[misc]
    def _repr_html_(self) -> str | None:
        if self.suffix != ".html" or not self.is_file():  # Derived paths have this class too.
            return None
        page = html.escape(self.read_text("utf-8"))
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 80vh; border: 0"></iframe>'


def write_report(
    run_dirs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    path: str | os.PathLike[str] | None = None,
) -> Path:
    """Write what `stepwatch report` writes, and return its path. A notebook shows the page.

    Args:
        run_dirs: A run folder, or several to compare.
        path: The file to write. If it exists, it must be a report. By default, `report.html` in
            the run folder, or `comparison.html` in the first of several.
    """
    folders = [run_dirs] if isinstance(run_dirs, str | os.PathLike) else run_dirs
    digests = [Digest(each) for each in folders]
    if not digests:
        raise StepwatchError("a report needs at least one run folder")
    name = layout.REPORT if len(digests) == 1 else layout.COMPARISON
    out = Path(path or digests[0].run.folder / name)
    if out.name in (layout.MANIFEST, layout.METRICS, layout.INCIDENTS) or out.is_dir():
        raise StepwatchError(f"the report cannot be written to {out}; name an .html file")
    try:
        _check_replaceable(out)
        _read(digests)
        page = Page(digests, names_of([each.run for each in digests]), is_served=False).html()
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(out, writer=os.getpid()) as staged:
            staged.write_bytes(page.encode(errors="replace"))
    except OSError as error:
        raise StepwatchError(f"cannot write {out}: {error}. Choose a file with -o.") from None
    return _Report(out)


def _check_replaceable(out: Path) -> None:
    if out.is_file():
        with out.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if not head or (head.lstrip().startswith(b"<!doctype") and TITLE_END.encode() in head):
            return
    if out.exists():
        raise StepwatchError(
            f"{out} exists and is not a stepwatch report. Remove it, or choose another with -o."
        )


def _read(digests: Sequence[Digest]) -> None:
    terminal = Console(stderr=True)
    with Progress(console=terminal, transient=True, disable=not terminal.is_terminal) as bar:
        task = bar.add_task("Reading", total=len(digests))
        for done, digest in enumerate(digests):
            digest.refresh(time.monotonic() + _PROGRESS_S)
            while digest.unread_bytes:
                share = digest.read_bytes / (digest.read_bytes + digest.unread_bytes)
                bar.update(task, completed=done + share)
                digest.refresh(time.monotonic() + _PROGRESS_S)
