"""Replays a folder of real training logs, beside trainproof if its command is given.

The folder has an index.json: `[{"name": ..., "file": ..., "went_wrong": true}, ...]`. Exits
non-zero if a run that went wrong is not flagged, or a healthy one is. A spike alone flags nothing.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

from stepwatch.replay.columns import Columns
from stepwatch.replay.curves import read_curve
from stepwatch.replay.review import review


def trainproof(command, path):
    done = subprocess.run([command, "epoch", path], capture_output=True, text=True)
    verdict = re.search(r"\b(PASS|WARN|FAIL|NOT-CHECKED)\b", done.stdout)
    return verdict[1] if verdict else "not read"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trainproof", metavar="COMMAND")
    options, mistakes = parser.parse_args(), 0
    print("| Log | Went wrong | stepwatch | Verdict | trainproof |\n" + "|---" * 5 + "|")
    for entry in json.loads((options.folder / "index.json").read_text()):
        path = options.folder / entry["file"]
        result = review(read_curve(path, Columns()), None, None)
        flags = [(each.step, each.check) for each in result.findings]
        flags += [(each.step, each.kind) for each in result.alarms if each.kind != "spike"]
        mistakes += bool(flags) != entry["went_wrong"]
        first = {name: step for step, name in sorted(flags, reverse=True)}
        found = ", ".join(f"`{name}` at {step:,}" for name, step in reversed(first.items()))
        theirs = trainproof(options.trainproof, path) if options.trainproof else ""
        cells = entry["name"], "yes" if entry["went_wrong"] else "no", found, result.health, theirs
        print(f"| {' | '.join(cells)} |")
    return bool(mistakes)


if __name__ == "__main__":
    sys.exit(main())
