"""A progress bar with a time estimate, on standard error."""

import os
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column


def is_first_process() -> bool:
    """The one that reports, known without importing torch."""
    return os.environ.get("RANK", "0") == "0"


def track[Step](steps: Sequence[Step], description: str) -> Iterator[Step]:
    columns = (
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=40)),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("left"),
        TimeRemainingColumn(),
    )
    silent = not steps or not is_first_process()
    options = {"refresh_per_second": 1, "speed_estimate_period": 3600}
    with Progress(*columns, console=Console(stderr=True), disable=silent, **options) as progress:  # type: ignore[arg-type]
        yield from progress.track(steps, description=description)
