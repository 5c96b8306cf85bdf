"""Share work among the processes of `accelerate launch`. With one process, these change nothing."""

from collections.abc import Callable, Sequence

import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from hf_halluguard.progress import track


def state() -> PartialState:
    return PartialState(cpu=not torch.accelerator.is_available())


def shared_map[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], description: str | None = None
) -> list[Result]:
    """Every process does its share of the jobs, and gets all the results in order."""
    own = list(enumerate(jobs))[state().process_index :: state().num_processes]
    results = [(index, function(job)) for index, job in (track(own, description) if description else own)]
    return [result for _, result in sorted(gather_object(results), key=lambda pair: pair[0])]
