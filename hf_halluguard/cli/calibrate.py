"""`calibrate` and `push`: make an artifact, and publish it."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from hf_halluguard.cli import options
from hf_halluguard.cli.loading import Loading, with_loading_options
from hf_halluguard.defaults import BATCH_SIZE, DETECTOR, MAX_NEW_TOKENS, MAX_PHOTOS, PROMPT, TUNING_PHOTOS
from hf_halluguard.methods import known_name

REPORT_FILE = "report.html"


@with_loading_options
def calibrate(
    loading: Loading,
    model: options.ModelArgument,
    images: Annotated[Path, Option(help="A folder of photos like those that the model will see.")],
    annotations: options.Annotations = None,
    output: Annotated[Path | None, Option(help="Also write the artifact to this folder.")] = None,
    method: Annotated[list[str] | None, Option(help="Calibrate only this one. May be repeated.")] = None,
    preset: Annotated[Literal["tuned", "paper"], Option(help="paper: the published constants, untuned.")] = "tuned",
    corrections: Annotated[Path | None, Option(help="Corrected answers for TLVS: parquet, JSON Lines or CSV.")] = None,
    detector: Annotated[str, Option(help="Labels the photos if there are no annotations; or none.")] = DETECTOR,
    max_photos: Annotated[int, Option(min=1, help="Use only the first so many photos.")] = MAX_PHOTOS,
    tuning_photos: Annotated[int, Option(min=1, help="Photos that each tuning trial describes.")] = TUNING_PHOTOS,
    trials: Annotated[int | None, Option(min=1, help="The most settings to try for each method.")] = None,
    sink_token: Annotated[list[str] | None, Option(help="A token of the sink vocabulary. May be repeated.")] = None,
    tau: Annotated[int | None, Option(min=1, help="The fixation score from which a token is a sink.")] = None,
    prompt: options.Prompt = PROMPT,
    max_new_tokens: options.MaxNewTokens = MAX_NEW_TOKENS,
    batch_size: options.BatchSize = BATCH_SIZE,
    cache: options.Cache = None,
) -> None:
    """Fit and tune the methods for a checkpoint. Afterwards the halluguard keyword works on it."""
    from hf_halluguard.data.photos import find_photos

    names = [known_name(name) for name in method or ()]
    find_photos(images)

    from hf_halluguard.artifacts import lookup
    from hf_halluguard.artifacts.calibration import check_destination
    from hf_halluguard.calibration import pipeline
    from hf_halluguard.report.calibration import calibration_page
    from hf_halluguard.runtime.processes import state

    if output:
        check_destination(output)
    loaded, processor, limits = loading.open(model)
    calibration = pipeline.calibrate(
        loaded,
        processor,
        images,
        annotations=annotations,
        methods=names or None,
        preset=preset,
        corrections=corrections,
        detector=None if detector.lower() == "none" else detector,
        max_photos=max_photos,
        tuning_photos=tuning_photos,
        trials=trials,
        sink_tokens=sink_token,
        tau=tau,
        prompt=prompt,
        max_new_tokens=max_new_tokens,
        batch_size=batch_size,
        processor_options=limits,
        cache=cache,
        revision=loading.revision,
    )
    if state().is_main_process:
        if output:
            calibration.save_pretrained(output)
        folder = output or lookup.stored_folder(calibration.config.base_model)
        (folder / REPORT_FILE).write_text(calibration_page(calibration), encoding="utf-8")
        print(f"Wrote the calibration and its {REPORT_FILE} to {folder}")


def push(
    folder: Annotated[Path, Argument(help="A calibration's folder.")],
    repo: Annotated[str, Argument(help="The Hub repo, such as org/name. It is created if need be.")],
    private: Annotated[bool, Option("--private", help="Create it as a private repo.")] = False,
) -> None:
    """Upload a calibration to the Hugging Face Hub, as the user of `hf auth login`."""
    from hf_halluguard.artifacts.calibration import Calibration

    print(Calibration.from_pretrained(folder).push_to_hub(repo, private=private or None))
