"""The `hf-halluguard` command. Each command imports what it needs when it runs, so that `--help` loads no torch."""

import logging
import sys

import typer

from hf_halluguard.cli import bench, calibrate, describe, evaluate, serve
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.progress import is_first_process
from hf_halluguard.report.terminal import printable

app = typer.Typer(
    help="Make vision-language models describe what is really in the picture.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    describe.describe,
    describe.explain,
    calibrate.calibrate,
    calibrate.push,
    evaluate.evaluate,
    bench.bench,
    serve.serve,
):
    app.command()(command)
app.add_typer(evaluate.score, name="score")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    logger = logging.getLogger("hf_halluguard")
    logger.handlers, logger.propagate = [_Notes()], False
    logger.setLevel(logging.INFO if is_first_process() else logging.ERROR)
    try:
        app(arguments, prog_name="hf-halluguard")
    except (HalluGuardError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
