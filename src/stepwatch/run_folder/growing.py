"""Follows a file that a run appends to, and reads each of its lines once."""

from collections.abc import Iterator
from pathlib import Path

from stepwatch.run_folder.readers import lines_backwards


class GrowingFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        """The end of the last line that was read."""
        self._last_line = b""

    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except FileNotFoundError:
            return 0

    def is_replaced(self) -> bool:
        """Return whether the lines that were read are gone, as when a new run takes the folder."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset - len(self._last_line))
                return file.read(len(self._last_line)) != self._last_line
        except FileNotFoundError:
            return self.offset > 0

    def new_lines(self, size: int) -> Iterator[tuple[int, bytes]]:
        """Yield each complete line in the first `size` bytes that is unread, with its offset."""
        if size <= self.offset:
            return
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                start = self.offset
                if start + len(line) > size or not line.endswith(b"\n"):
                    return
                self.offset, self._last_line = start + len(line), line
                yield start, line

    def skip_to_end(self) -> None:
        start, line = next(lines_backwards(self.path), (0, None))
        self._last_line = b"" if line is None else line + b"\n"
        self.offset = start + len(self._last_line)
