"""`serve`: an OpenAI-compatible endpoint."""

from typing import Annotated

from typer import Option

from hf_halluguard.cli import options
from hf_halluguard.methods import AUTO


def serve(
    model: options.ModelArgument,
    method: options.Method = AUTO,
    host: Annotated[str, Option(help="The address to listen on. The server has no authentication.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    artifacts: options.Artifacts = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    revision: options.Revision = None,
    bits: options.Bits = None,
    max_tiles: options.MaxTiles = None,
    max_pixels: options.MaxPixels = None,
) -> None:
    """Serve /v1/chat/completions with images and streaming, guarded by default."""
    guard = options.guard(method)

    import uvicorn

    from hf_halluguard.integrations.server import create_app
    from hf_halluguard.runtime.responder import Responder

    responder = Responder(*options.open_model(model, device, dtype, revision, bits, max_tiles, max_pixels))
    uvicorn.run(create_app(responder, guard, artifacts, host), host=host, port=port)
