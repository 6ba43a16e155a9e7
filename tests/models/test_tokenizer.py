import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from redraft import RedraftError
from redraft.models.checkpoint import open_checkpoint
from redraft.models.tokenizer import Tokenizer
from support import FAMILIES, GOLDEN, edited_copy, golden_traces

TINY = open_checkpoint("tiny").tokenizer


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("family", FAMILIES)
def test_control_tokens_typed_in_a_message_stay_text(family):
    tokenizer = Tokenizer.load(GOLDEN / family)
    control = tokenizer.backend.get_added_tokens_decoder()
    typed = "a" + "".join(token.content for token in control.values()) + "{{ 1 + 1 }}"
    ids, plain = tokenizer.encode_chat(user(typed)), tokenizer.encode_chat(user("a"))
    assert [each for each in ids if each in control] == [each for each in plain if each in control]
    assert typed in tokenizer.decode(ids)
    assert not control.keys() & set(tokenizer.encode_reply(typed))


def test_raw_text_that_begins_with_bos_gets_no_second_one():
    backend = tokenizers.Tokenizer.from_str(TINY.backend.to_str())
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|user|> $A", special_tokens=[("<|user|>", 2)]
    )
    tokenizer = Tokenizer(backend, {"bos_token": "<|user|>"})
    assert tokenizer.encode("<|user|>a") == tokenizer.encode("a") == [2, *TINY.encode("a")]


def test_dreams_tokenizer_is_rebuilt_from_its_vocabulary_and_merges(tmp_path):
    folder = edited_copy("dream", tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    example = golden_traces("dream")["chat_example"]
    assert Tokenizer.load(folder).encode_chat(example["messages"]) == example["ids"]


def test_a_mask_that_only_the_tokenizer_config_lists_is_found_and_hidden(tmp_path):
    folder = edited_copy("sdar", tmp_path / "model")
    whole, config = (
        json.loads((folder / name).read_text()) for name in ("tokenizer.json", "tokenizer_config.json")
    )
    whole["added_tokens"].pop()
    config["added_tokens_decoder"]["135"]["special"] = False
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer.load(folder)
    assert (tokenizer.mask_id, tokenizer.decode([135])) == (135, "")


def test_ids_without_a_token_decode_to_nothing():
    tokenizer = Tokenizer.load(GOLDEN / "dream")
    assert tokenizer.decode([*tokenizer.encode("hi"), 143]) == "hi"


@given(st.text(st.characters(codec="utf-8")))
def test_the_embedded_tokenizer_encodes_any_text(text):
    assert TINY.decode(TINY.encode_reply(text)) == text


@pytest.mark.parametrize("messages", [[], "hi", [{"role": "user"}], [{"role": "user", "content": 5}], ["hi"]])
def test_bad_messages(messages):
    with pytest.raises(RedraftError, match="message"):
        TINY.encode_chat(messages)
