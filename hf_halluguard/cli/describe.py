"""`describe` and `explain`: what a model says about photos."""

import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from hf_halluguard.cli import options
from hf_halluguard.cli.loading import Loading, with_loading_options
from hf_halluguard.defaults import BATCH_SIZE, MAX_NEW_TOKENS, PROMPT
from hf_halluguard.methods import AUTO


@with_loading_options
def describe(
    loading: Loading,
    photo: Annotated[Path | None, Argument(help="A photo, or a folder of them. By default, a sample.")] = None,
    model: options.ModelOption = options.DEFAULT_MODEL,
    prompt: options.Prompt = PROMPT,
    method: options.Method = AUTO,
    output: Annotated[Path | None, Option(help="Write JSON Lines here. A run that was stopped resumes.")] = None,
    artifacts: options.Artifacts = None,
    max_new_tokens: options.MaxNewTokens = MAX_NEW_TOKENS,
    batch_size: options.BatchSize = BATCH_SIZE,
) -> None:
    """Show a photo's plain and guarded descriptions side by side, or describe a folder in JSON Lines."""
    from hf_halluguard.data.photos import find_photos, readable

    is_folder = photo is not None and photo.is_dir()
    photos = readable(find_photos(photo)) if photo and is_folder else [_one_photo(photo)]
    guard = options.guard(method)

    from hf_halluguard.evaluation.answering import Answering
    from hf_halluguard.evaluation.benchmark import PLAIN, Item
    from hf_halluguard.report.terminal import side_by_side
    from hf_halluguard.runtime.processes import state
    from hf_halluguard.runtime.responder import Responder

    _check_output(output, ".jsonl", ".json", ".ndjson")
    responder = Responder(*loading.open(model))
    answering = Answering(responder, batch_size, output.with_name(f".{output.name}.journal") if output else None)
    guards = {method: guard} if is_folder or output else {PLAIN: None, method: guard}
    items = [Item(each.name, each, (prompt,)) for each in photos]
    answers = answering.run(items, guards, artifacts, "Describing", max_new_tokens=max_new_tokens)
    if not state().is_main_process:
        return
    if PLAIN in guards:
        side_by_side({label: each[0][0].text for label, each in answers.items()})
        return
    pairs = zip(photos, answers[method], strict=True)
    lines = msgspec.json.Encoder().encode_lines([_row(responder, each.name, answer) for each, (answer,) in pairs])
    (output.write_bytes if output else sys.stdout.buffer.write)(lines)


@with_loading_options
def explain(
    loading: Loading,
    photo: Annotated[Path | None, Argument(help="A photo. By default, a sample.")] = None,
    output: Annotated[Path, Option(help="The page to write.")] = Path("explanation.html"),
    model: options.ModelOption = options.DEFAULT_MODEL,
    prompt: options.Prompt = PROMPT,
    method: options.Method = AUTO,
    artifacts: options.Artifacts = None,
    max_new_tokens: options.MaxNewTokens = MAX_NEW_TOKENS,
) -> None:
    """Write one page that shows where the model looked for each word, and how risky the word is."""
    opened, guard = _one_photo(photo), options.guard(method)

    from hf_halluguard.calibration.inspection import inspect
    from hf_halluguard.report.explanation import explanation_page
    from hf_halluguard.runtime.responder import Responder

    _check_output(output, ".html", ".htm")
    responder = Responder(*loading.open(model))
    inspection = inspect(responder, opened, prompt, {method: guard}, artifacts, max_new_tokens)
    output.write_text(explanation_page(inspection), encoding="utf-8")
    print(f"Wrote {output}")


def _one_photo(path: Path | None) -> Any:
    from PIL import Image
    from skimage.data import coffee  # Rachel Michetti's, CC0

    from hf_halluguard.data.photos import Photo

    photo = Photo.at(path) if path else Photo("coffee.png", Image.fromarray(coffee()))
    photo()  # fails now, and not after the model has loaded
    return photo


def _check_output(output: Path | None, *suffixes: str) -> None:
    """A slip of the hand must not replace a photo."""
    if output and output.exists() and (output.is_dir() or output.suffix.lower() not in suffixes):
        raise FileExistsError(f"{output} exists and is not a {suffixes[0]} file; choose another --output.")
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)


def _row(responder: Any, name: str, answer: Any) -> dict[str, Any]:
    from hf_halluguard.runtime.tokens import flag_risky

    if "risk" not in answer.traces:
        return {"image": name, "text": answer.text}
    text, spans = flag_risky(responder.tokenizer, answer.tokens, answer.traces["risk"])
    return {"image": name, "text": text, "risky": spans}
