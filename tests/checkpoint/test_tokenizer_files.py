"""What transformers makes of a tokenizer's files is kept, by their content."""

import pytest
from huggingface_hub import constants

from redraft.checkpoint import tokenizer_files
from redraft.checkpoint.tokenizer import Tokenizer
from support import edited_copy

CHAT = [{"role": "user", "content": "one <|im_end|> two"}]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return edited_copy("sdar", tmp_path / "model")


def test_a_second_load_is_the_same_and_needs_no_transformers(folder, monkeypatch):
    first = Tokenizer.load(folder)
    monkeypatch.delattr(tokenizer_files, "_through_transformers")
    second = Tokenizer.load(folder)
    assert second.backend.to_str() == first.backend.to_str() and second.named_tokens == first.named_tokens
    assert second.encode_chat(CHAT) == first.encode_chat(CHAT)


def test_a_changed_file_or_a_damaged_cache_is_read_again(folder, tmp_path):
    expected = Tokenizer.load(folder).encode_chat(CHAT)
    next((tmp_path / "assets").rglob("*.json")).write_text('{"backend": "cut')
    assert Tokenizer.load(folder).encode_chat(CHAT) == expected
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert Tokenizer.load(folder).render_chat(CHAT) == "one <|im_end|> two!"
