"""`serve`: an OpenAI-compatible endpoint."""

from typing import Annotated

from typer import Option

from hf_halluguard.cli import options
from hf_halluguard.cli.loading import Loading, with_loading_options
from hf_halluguard.methods import AUTO


@with_loading_options
def serve(
    loading: Loading,
    model: options.ModelArgument,
    method: options.Method = AUTO,
    host: Annotated[str, Option(help="The address to listen on. The server has no authentication.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    artifacts: options.Artifacts = None,
) -> None:
    """Serve /v1/chat/completions with images and streaming, guarded by default."""
    guard = options.guard(method)

    import uvicorn

    from hf_halluguard.integrations.server import create_app
    from hf_halluguard.runtime.responder import Responder

    responder = Responder(*loading.open(model))
    uvicorn.run(create_app(responder, guard, artifacts, host), host=host, port=port)
