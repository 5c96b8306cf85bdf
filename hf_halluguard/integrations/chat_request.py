"""An OpenAI chat request, checked. Nothing in it can name a file, an address or an artifact."""

import base64
import io
from typing import Annotated, Any, Literal

import msgspec
from PIL import Image

from hf_halluguard.data.photos import Photo
from hf_halluguard.errors import HalluGuardError
from hf_halluguard.runtime.responder import Messages

MAX_IMAGES, MAX_PIXELS, MAX_CHARACTERS = 32, 120_000_000, 1_000_000  # in one request
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")  # OpenAI's; some of Pillow's others run outside programs
Positive = Annotated[int, msgspec.Meta(ge=1)]
StopText = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]


class _Text(msgspec.Struct, tag="text"):
    text: str


class _Address(msgspec.Struct):
    url: str


class _Image(msgspec.Struct, tag="image_url"):
    image_url: _Address


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text | _Image]

    @property
    def parts(self) -> list[_Text | _Image]:
        return [_Text(self.content)] if isinstance(self.content, str) else self.content


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False


class _Format(msgspec.Struct):
    type: Literal["text"]


class ChatRequest(msgspec.Struct):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    halluguard: str | list[str] | bool | None = None  # registered names; false is plain generation
    stream: bool | None = False
    stream_options: _StreamOptions | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] | None = None
    stop: StopText | Annotated[list[StopText], msgspec.Meta(max_length=4)] | None = None
    response_format: _Format | None = None
    n: Literal[1] | None = None
    # Refused when set, since an answer that ignored them would be wrong.
    tools: Any = None
    logprobs: Any = None
    logit_bias: Any = None
    frequency_penalty: Any = None
    presence_penalty: Any = None
    halluguard_artifacts: Any = None

    @classmethod
    def parse(cls, body: bytes) -> ChatRequest:
        try:
            request = msgspec.json.decode(body, type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise HalluGuardError(f"Cannot read the request: {error}.") from None
        fields = cls.__struct_fields__
        if refused := [name for name in fields[fields.index("tools") :] if getattr(request, name)]:
            raise HalluGuardError(f"This server does not take {refused[0]}.")
        parts = [part for message in request.messages for part in message.parts]
        if sum(len(part.text) for part in parts if isinstance(part, _Text)) > MAX_CHARACTERS:
            raise HalluGuardError(f"A request may hold {MAX_CHARACTERS:,} characters of text at most.")
        images = [part for part in parts if isinstance(part, _Image)]
        if len(images) > MAX_IMAGES or sum(map(_pixels, images)) > MAX_PIXELS:
            raise HalluGuardError(f"A request may hold {MAX_IMAGES} images and {MAX_PIXELS:,} pixels at most.")
        return request

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def sampling(self) -> dict[str, Any]:
        """What the request leaves out comes from the model's generation config."""
        if self.temperature == 0:
            return {"do_sample": False}
        given = {name: value for name in ("temperature", "top_p") if (value := getattr(self, name)) is not None}
        return given | {"do_sample": True} if given else {}

    def chat(self) -> Messages:
        return [
            {"role": message.role.replace("developer", "system"), "content": list(map(_opened, message.parts))}
            for message in self.messages
        ]


def _opened(part: _Text | _Image) -> dict[str, Any]:
    if isinstance(part, _Text):
        return {"type": "text", "text": part.text}
    return {"type": "image", "image": Photo("in the request", _content(part))()}


def _content(image: _Image) -> bytes:
    header, _, data = image.image_url.url.partition(";base64,")
    if not header.startswith("data:") or not data:
        raise HalluGuardError("Send each image as a base64 data: URL; this server opens no file and no address.")
    try:
        return base64.b64decode(data)
    except ValueError as error:
        raise HalluGuardError(f"An image's base64 is damaged: {error}.") from None


def _pixels(image: _Image) -> int:
    """From the header alone, so that an oversized image is never decoded."""
    try:
        with Image.open(io.BytesIO(_content(image)), formats=_FORMATS) as opened:
            return opened.width * opened.height
    except Image.DecompressionBombError:
        return MAX_PIXELS + 1
    except OSError:
        raise HalluGuardError(f"An image is in none of the formats {', '.join(_FORMATS)}.") from None
