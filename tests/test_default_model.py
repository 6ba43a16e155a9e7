"""The default model and its packaged drafter, on their real weights."""

import os
import subprocess
import sys

import pytest

from redraft import LLM, RedraftError

SKY = [{"role": "user", "content": "Why is the sky blue?"}]


@pytest.fixture(scope="module")
def llm():
    with LLM(device="cpu") as loaded:
        yield loaded


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "seed": 3}], ids=["greedy", "seeded"])
def test_it_answers_in_fewer_forwards_with_the_same_tokens(llm, sampling):
    chats = [SKY, [{"role": "user", "content": "Name three things to pack for a rainy hike."}]]
    plain, drafted = (
        llm.chat(chats, max_tokens=40, decoder=decoder, **sampling)
        for decoder in ("autoregressive", "speculative:adaptive=false")
    )
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    assert "scatter" in drafted[0].text and drafted[0].draft_forwards
    assert sum(each.forwards for each in drafted) < sum(each.forwards for each in plain) / 1.6


def test_a_decoder_that_needs_oput_says_how_to_have_the_old_default(llm):
    assert llm.decoder.name == "speculative"
    with pytest.raises(RedraftError, match="--model tiny"):
        llm.chat(SKY, decoder="redraft")


def test_with_no_hub_the_error_offers_tiny(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    ended = subprocess.run(
        [sys.executable, "-m", "redraft", "generate", "Hi"], env=offline, capture_output=True, text=True
    )
    assert ended.returncode == 1 and "--model tiny" in ended.stderr and len(ended.stderr.splitlines()) == 1
