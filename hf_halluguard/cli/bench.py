"""`bench`: what a guard costs on this model and machine."""

from typing import Annotated

from typer import Argument, Option

from hf_halluguard.cli import options
from hf_halluguard.cli.loading import Loading, with_loading_options
from hf_halluguard.report.terminal import print_json, print_scores


@with_loading_options
def bench(
    loading: Loading,
    model: Annotated[str, Argument(help="A checkpoint, or random-llava for random weights.")] = options.DEFAULT_MODEL,
    method: options.Methods = None,
    batch_size: Annotated[int, Option(min=1)] = 1,
    num_beams: Annotated[int, Option(min=1)] = 1,
    new_tokens: Annotated[int, Option(min=4, help="Tokens to generate in each run.")] = 32,
    rounds: Annotated[int, Option(min=1, help="How often each contender runs, in turn with the others.")] = 7,
    baselines: Annotated[bool, Option(help="Also time two passes, under sdpa and under eager attention.")] = True,
    pipeline: Annotated[bool, Option("--pipeline", help="Call through transformers' pipeline.")] = False,
    compiled: Annotated[bool, Option("--compile", help="Use a static cache and torch.compile.")] = False,
    shape: Annotated[tuple[int, int], Option(help="random-llava's layers and width; 7B has 32 and 4096.")] = (8, 1024),
    image_tokens: Annotated[int, Option(min=1, help="random-llava's image tokens.")] = 576,
    artifacts: options.Artifacts = None,
    as_json: options.Json = False,
) -> None:
    """Time and peak memory as ratios to plain generation, and the operators in a step."""
    guards = options.guards(method or ["savae", "tlvs", "pai"])

    from hf_halluguard.evaluation import speed, workloads
    from hf_halluguard.runtime.responder import Responder

    if model == workloads.RANDOM_LLAVA:
        workload = workloads.random_llava(*shape, image_tokens, batch_size, loading.device, loading.dtype)
    else:
        responder = Responder(*loading.open(model))
        workload = workloads.on_photos(responder, batch_size, pipeline)
    rows = speed.measure(workload, guards, artifacts, new_tokens, rounds, num_beams, baselines, compiled)
    setting = f"{model}, {workload.description}, {num_beams} beams{', compiled' * compiled}"
    if as_json:
        print_json({"setting": setting, "rows": rows})
    else:
        print_scores(rows, setting, digits=2)
