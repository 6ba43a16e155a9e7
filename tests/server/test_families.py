"""The families whose decoding differs most, over HTTP."""

import json

import pytest

from redraft.server.playground.offers import offers
from support import SEEDED, golden_llm

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize("family", [*SEEDED, "diffusion_gemma"])
def test_each_decoder_on_offer_streams_frames_that_end_as_its_answer(family, serve):
    server = serve(golden_llm(family))
    specs = [each["spec"] for each in offers(server.llm.checkpoint, server.llm.decoder)["decoders"]]
    names = {spec.partition(":")[0] for spec in specs}
    assert names == {"entropy_bound"} if family == "diffusion_gemma" else names > {"rdd", "speculative"}
    assert ("autoregressive" in names) == (family == "nemotron")
    for spec in specs:
        options = {"decoder": spec, "max_tokens": 9, "temperature": 0.7, "seed": 1}
        body = {"prompt": [40] * 8, "stream": True, "diffusing": True} | options
        lines = server.http.post("/v1/completions", json=body).text.split("\n\n")
        choices = [json.loads(line[5:])["choices"][0] for line in lines if line.startswith("data: {")]
        frames, texts = [choice["step"] for choice in choices if "step" in choice], []
        for frame in frames:
            texts[frame["start"] :] = frame["texts"]
        [result] = server.llm.generate([[40] * 8], **options)
        assert "".join(texts) == result.text and len(frames) == result.forwards and frames[-1]["ending"]


def test_an_image_is_refused_by_every_api(serve):
    def user(*parts):
        return [{"role": "user", "content": list(parts)}]

    http = serve().http
    for path, body in [
        ("chat/completions", {"messages": user({"type": "image_url", "image_url": {"url": "x"}})}),
        ("responses", {"input": user({"type": "input_image", "image_url": "x"})}),
        ("messages", {"messages": user(IMAGE)}),
        ("messages", {"messages": user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]})}),
    ]:
        response = http.post(f"/v1/{path}", json=body)
        assert response.status_code == 400 and "text alone" in response.json()["error"]["message"]
