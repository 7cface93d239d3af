"""The command line that the benchmarks of single ops share."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bench import results
from bench.results import Run


class Parser(argparse.ArgumentParser):
    """A command adds to `modes` whatever else excludes `--update` and `--show`."""

    def __init__(self, module: str, doc: str | None, providers: Collection[str], name: str) -> None:
        super().__init__(prog=f"python -m {module}", description=doc)
        self.add_argument(
            "--only", metavar="REGEX", type=results.pattern, help="run the cases whose names match"
        )
        self.add_argument(
            "--providers",
            nargs="+",
            choices=providers,
            metavar="NAME",
            help=f"any of {', '.join(providers)} (default: all that can run here)",
        )
        self.add_argument(
            "--output", metavar="DIR", type=Path, default=results.DIRECTORY, help="for NAME.json"
        )
        self.add_argument("--name", help=f"default: {name}, with -partial for a part of a run")
        self.modes = self.add_mutually_exclusive_group()
        self.modes.add_argument(
            "--update", action="store_true", help="measure the selection again, and keep the rest"
        )
        self.modes.add_argument(
            "--show", metavar="RUN", type=results.stored, help="only print a stored run's summary"
        )

    def check_providers(self, chosen: list[str], available: list[str]) -> None:
        if absent := [name for name in chosen if name not in available]:
            self.error(f"{', '.join(absent)} cannot run here; these can: {', '.join(available)}")

    def reopen(self, path: Path, described: dict[str, Any]) -> Run:
        try:
            return Run.reopen(path, described)
        except ValueError as error:
            self.error(str(error))
