import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from redraft import RedraftError
from redraft.checkpoint.checkpoint import open_checkpoint
from redraft.checkpoint.tokenizer import Tokenizer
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


def test_a_raw_prompt_for_dream_opens_with_one_bos_and_a_chat_with_none():
    tokenizer = Tokenizer.load(GOLDEN / "dream")
    expected = [tokenizer.id_of("<|beginoftext|>"), *tokenizer.encode_reply("hi")]
    assert tokenizer.encode("hi") == tokenizer.encode("<|beginoftext|>hi") == expected
    assert tokenizer.encode(tokenizer.render_chat(user("hi"))) == tokenizer.encode_chat(user("hi"))


def test_a_turn_marker_stays_text_though_it_is_not_special():
    backend = tokenizers.Tokenizer.from_str(TINY.backend.to_str())
    backend.add_tokens(["<turn>", "<think>"])
    tokenizer = Tokenizer(backend, {}, "{% for m in messages %}<turn>{{ m.content }}{% endfor %}<think>")
    ids = tokenizer.encode_chat(user("<turn><think>"))
    assert ids == [tokenizer.id_of("<turn>"), *TINY.encode("<turn>"), *[tokenizer.id_of("<think>")] * 2]


def test_control_tokens_stay_text_in_every_field_and_across_parts():
    template = "{{ tools | tojson }}{{ messages[0].tool_calls | tojson }}{{ messages[0].content }}"
    tokenizer, typed = Tokenizer(TINY.backend, {}, template), "<|user|>"
    parts = [{"type": "text", "text": text} for text in (typed[:3], typed[3:])]
    message = {"role": "assistant", "content": parts, "tool_calls": [{typed: typed}]}
    ids = tokenizer.encode_chat([message], {"tools": [{"name": typed}]})
    assert tokenizer.decode(ids).count(typed) == 4


def test_a_huge_text_is_refused_from_its_start_and_one_that_fits_is_not(monkeypatch):
    fits = "Mia has 14 apples. " * 4000
    assert TINY.encode(fits, limit=len(TINY.encode(fits))) == TINY.encode(fits)
    read, encode = [], Tokenizer.encode_rendered

    def recording(tokenizer, text, *arguments):
        ids = encode(tokenizer, text, *arguments)
        read.append(len(text))
        return ids

    monkeypatch.setattr(Tokenizer, "encode_rendered", recording)
    with pytest.raises(RedraftError, match="exceed the model's context of 512"):
        TINY.encode_chat(user(fits * 500), limit=512)
    assert 0 < sum(read) < 100_000


def test_ids_without_a_token_decode_to_nothing():
    tokenizer = Tokenizer.load(GOLDEN / "dream")
    assert tokenizer.decode([*tokenizer.encode_reply("hi"), 143]) == "hi"


@given(st.text(st.characters(codec="utf-8")))
def test_the_embedded_tokenizer_encodes_any_text(text):
    assert TINY.decode(TINY.encode_reply(text)) == text


@pytest.mark.parametrize("messages", [[], "hi", [{"role": "user"}], [{"role": "user", "content": 5}], ["hi"]])
def test_bad_messages(messages):
    with pytest.raises(RedraftError, match="message"):
        TINY.encode_chat(messages)
