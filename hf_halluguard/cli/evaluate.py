"""`evaluate` and `score`: what a method does to a model's answers."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

from hf_halluguard.cli import options
from hf_halluguard.cli.loading import Loading, with_loading_options
from hf_halluguard.defaults import BATCH_SIZE, PROMPT
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.report.terminal import print_json, print_scores

BenchmarkName = Literal[
    "chair", "pope", "pope-chat", "amber-generative", "amber-discriminative", "hallusionbench", "mmhal"
]
score = Typer(help="Score answers that were generated elsewhere.", no_args_is_help=True)


@with_loading_options
def evaluate(
    loading: Loading,
    benchmark: Annotated[BenchmarkName, Argument(case_sensitive=False)],
    model: options.ModelArgument,
    images: Annotated[Path, Option(help="The folder of the benchmark's photos.")],
    method: options.Methods = None,
    annotations: options.Annotations = None,
    data: Annotated[list[Path] | None, Option(help="The benchmark's own question files, or AMBER's folder.")] = None,
    output: Annotated[Path, Option(help="The folder for answers, scores and plot.")] = Path("halluguard-results"),
    limit: Annotated[int | None, Option(min=1, help="Use only the first so many photos.")] = None,
    split: Annotated[list[str] | None, Option(help="Build only this POPE split. May be repeated.")] = None,
    pairs: Annotated[int, Option(min=1, help="Pairs of POPE questions to build for each photo and split.")] = 3,
    synonyms: options.Synonyms = None,
    prompt: options.Prompt = PROMPT,
    max_new_tokens: Annotated[int | None, Option(min=1, help="By default, the benchmark's.")] = None,
    num_beams: Annotated[int, Option(min=1)] = 1,
    artifacts: options.Artifacts = None,
    record: Annotated[bool, Option("--record", help="Add the scores to the card in the --artifacts folder.")] = False,
    as_json: options.Json = False,
    batch_size: options.BatchSize = BATCH_SIZE,
    cache: options.Cache = None,
) -> None:
    """Compare methods with plain generation on a benchmark. A run that was stopped resumes."""
    from hf_halluguard.evaluation.benchmark import require_photos

    if record and not (artifacts and Path(artifacts).is_dir()):
        raise HalluGuardError("--record needs the calibration's folder in --artifacts.")
    labels = _annotations(annotations, synonyms) if annotations else None
    questions = _benchmark(benchmark, images, labels, data or [], limit, prompt, pairs, split)
    require_photos(questions.items)
    guards = options.guards(method)

    from hf_halluguard.artifacts.calibration import Calibration
    from hf_halluguard.evaluation import runner
    from hf_halluguard.report.plots import invented_against_recall
    from hf_halluguard.runtime.processes import state

    loaded, processor, limits = loading.open(model)
    generation: dict[str, Any] = {"max_new_tokens": max_new_tokens or questions.max_new_tokens}
    if num_beams > 1:
        generation["num_beams"] = num_beams
    report = runner.evaluate(
        loaded,
        processor,
        questions,
        guards,
        artifacts=artifacts,
        output=output,
        batch_size=batch_size,
        processor_options=limits,
        cache=cache,
        **generation,
    )
    if not state().is_main_process:
        return
    if benchmark == "chair":
        invented_against_recall(report.rows, report.setting).savefig(output / "chair.png")
    if record and artifacts:
        Calibration.from_pretrained(artifacts).updated(results={benchmark: report.summary()}).save_pretrained(artifacts)
    if as_json:
        print_json(report.to_dict())
    else:
        print_scores(report.rows, f"{benchmark}: {report.setting}")


@score.command()
def chair(
    captions: Annotated[Path, Argument(help="JSON, JSON Lines or CSV, with image_id and caption.")],
    annotations: options.Annotations = None,
    synonyms: options.Synonyms = None,
    as_json: options.Json = False,
) -> None:
    """CHAIR, recall and fluency of anyone's captions, without a model."""
    from hf_halluguard.evaluation.chair import score_file

    scores = score_file(captions, _annotations(annotations, synonyms))
    if as_json:
        print_json(scores)
    else:
        print_scores({captions.name: scores}, "chair")


def _annotations(paths: list[Path] | None, synonyms: Path | None) -> Any:
    from hf_halluguard.data.coco import Annotations
    from hf_halluguard.data.vocabulary import Vocabulary

    if not paths:
        raise HalluGuardError("Give the photos' COCO files with --annotations.")
    return Annotations(paths, Vocabulary.coco(synonyms))


def _benchmark(
    name: str,
    images: Path,
    labels: Any,
    data: list[Path],
    limit: int | None,
    prompt: str,
    pairs: int,
    splits: list[str] | None,
) -> Any:
    from hf_halluguard.evaluation.amber import AmberDiscriminative, AmberGenerative
    from hf_halluguard.evaluation.chair import Chair
    from hf_halluguard.evaluation.hallusionbench import HallusionBench
    from hf_halluguard.evaluation.mmhal import MMHal
    from hf_halluguard.evaluation.pope import SPLITS, Pope

    if name.startswith("pope") and data:
        return Pope.from_files(data, images, chat=name == "pope-chat", limit=limit)
    if name in ("chair", "pope", "pope-chat") and labels is None:
        raise HalluGuardError(f"{name} needs the photos' COCO files; give them with --annotations.")
    if name == "chair":
        return Chair(images, labels, prompt=prompt, limit=limit)
    if name.startswith("pope"):
        chosen = splits or SPLITS
        return Pope.from_annotations(images, labels, pairs=pairs, splits=chosen, chat=name == "pope-chat", limit=limit)
    if len(data) != 1:
        raise HalluGuardError(f"{name} needs one --data: its definition {'folder' if 'amber' in name else 'file'}.")
    kinds: dict[str, Any] = {each.name: each for each in (AmberGenerative, AmberDiscriminative, HallusionBench, MMHal)}
    return kinds[name](data[0], images, limit=limit)
