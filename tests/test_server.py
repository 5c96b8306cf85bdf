"""The server on loopback, with the real openai client."""

import base64
import io
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import uvicorn
from cases import calibration_for, guarded, prompt
from families import photo
from PIL import Image

from hf_halluguard.integrations.server import create_app
from hf_halluguard.runtime.responder import Responder


@pytest.fixture
def client(tiny):
    app = create_app(Responder(*tiny), "auto", calibration_for(tiny[0]))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", api_key="none", max_retries=0
        ) as client:
            yield client
        server.should_exit = True
        thread.join()


def ask(client, image, text="describe the image", **options):
    if not isinstance(image, str):
        image.save(content := io.BytesIO(), "png")
        image = f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": text}]
    return client.chat.completions.create(
        model="any", messages=[{"role": "user", "content": parts}], **{"max_tokens": 6} | options
    )


def library_text(tiny, seed, guard):
    return tiny[1].decode(guarded(tiny[0], prompt(*tiny, photos=[photo(seed)]), guard).sequences[0, -6:])


def test_eight_clients_get_the_librarys_text(client, tiny):
    guards = [None, False, "savae", ["savae", "tlvs"]] * 2

    def streamed(seed, guard):
        chunks = ask(client, photo(seed), stream=True, extra_body={"halluguard": guard})
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(streamed, range(8), guards))
    assert texts == [library_text(tiny, seed, "auto" if guard is None else guard) for seed, guard in enumerate(guards)]


def test_usage_and_stop_texts(client, tiny):
    reply, text = ask(client, photo()), library_text(tiny, 0, "auto")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason, reply.usage.completion_tokens) == (
        text,
        "length",
        6,
    )
    stop = " ".join(text.split()[2:4])
    choice = ask(client, photo(), stop=stop).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0].strip(), "stop")
    assert len(client.models.list().data) == 1


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_frees_the_model(client, tiny, stream):
    passes = []
    tiny[0].lm_head.register_forward_hook(lambda *_: passes.append(time.sleep(0.005)))
    if stream:
        with ask(client, photo(), max_tokens=1500, stream=True) as chunks:
            next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            ask(client, photo(), max_tokens=1500, timeout=0.5)
    assert ask(client, photo()).choices[0].message.content
    assert len(passes) < 1000


def test_requests_name_no_file_address_or_artifact(client, album):
    path = album[0] / "00.png"
    for address in (str(path), path.as_uri(), f"{client.base_url}models"):
        with pytest.raises(openai.BadRequestError, match="data: URL"):
            ask(client, address)
    refusals = {
        "Unknown method": {"halluguard": str(path)},
        "halluguard_artifacts": {"halluguard_artifacts": str(album[0])},
    }
    for cause, body in refusals.items():
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(client, photo(), extra_body=body, stream=True)


def test_limits(client):
    with pytest.raises(openai.BadRequestError, match="pixels at most"):
        ask(client, Image.new("1", (14000, 14000)))
    with pytest.raises(openai.BadRequestError, match="context holds"):
        ask(client, photo(), "dog " * 3000)
    with pytest.raises(openai.BadRequestError):
        ask(client, photo(), extra_headers={"Host": "example.org"})
