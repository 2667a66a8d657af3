"""Hands committed checkpoints to the sinks that take files. On rank 0 only."""

import shutil
import uuid
from concurrent.futures import Future
from pathlib import Path

from stepwatch.checkpoint import naming
from stepwatch.checkpoint.saver import CheckpointSaver
from stepwatch.checkpoint.storage.store import Store
from stepwatch.engine.outputs import Outputs
from stepwatch.utils.errors import describe
from stepwatch.utils.files import link_or_copy
from stepwatch.utils.messages import warn


class Offers:
    """One folder's uploads to the sinks.

    Attributes:
        uploads: By checkpoint. A result says whether all sinks have stored it.
    """

    def __init__(self, store: Store, saver: CheckpointSaver) -> None:
        self._store, self._saver = store, saver
        self.uploads: dict[str, Future[bool]] = {}

    def add(
        self, outputs: Outputs, name: str, artifact: str, files: Path, *, is_staged: bool
    ) -> None:
        """Queue a checkpoint for the sinks, without waiting for them.

        Its files must stay until the upload ends. But a staging folder is removed after the save,
        and a later save may replace a checkpoint whose name does not tell its step.
        """
        kept = None
        if is_staged:
            kept = files = files.rename(files.with_name(f"offered-{files.name}"))
        elif not naming.has_step(self._saver.filename):
            kept = self._store.staging(uuid.uuid4().hex)
            try:
                files = shutil.copytree(files, kept / name, copy_function=link_or_copy)
            except OSError as error:
                shutil.rmtree(kept, ignore_errors=True)
                warn(f"the sinks do not get {files} ({describe(error)})")
                return
        if upload := outputs.offer_file(artifact, files):
            self.uploads[name] = upload
            if kept:
                upload.add_done_callback(lambda _: shutil.rmtree(kept, ignore_errors=True))
