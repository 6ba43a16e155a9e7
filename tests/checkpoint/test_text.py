"""Prompt ids and answers' text against transformers', for each kind of tokenizer and way of saving it."""

import json
from dataclasses import replace

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from redraft import Options
from redraft.checkpoint.checkpoint import open_checkpoint
from redraft.checkpoint.tokenizer import Tokenizer
from redraft.engine.output import Output
from redraft.engine.request import Request

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|turn|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SPECIAL, ORDINARY = ["<s>", "</s>", "<|turn|>", "<|observation|>"], ["<item_17>", "<think>", "<tool_call>"]
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}


def sentencepiece():
    merges = [("▁", "▁"), ("▁▁", "▁▁"), ("▁", "a"), ("a", "b"), ("▁", "1")]
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab1retun", *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    backend.add_special_tokens(["<unk>"])
    return backend


def byte_level():
    merges = [("Ġ", "Ġ"), ("Ġ", "a"), ("a", "b"), ("1", "1"), ("a", "ð")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


# The model's type, its tokenizer, its tokenizer_config.json, and whether early transformers 4 saved it.
FOLDERS = {
    "sentencepiece": ("llama", sentencepiece, {"tokenizer_class": "LlamaTokenizer", "legacy": False}, False),
    "legacy": ("llama", sentencepiece, {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}, True),
    "as saved": ("llama", sentencepiece, {"tokenizer_class": "PreTrainedTokenizerFast"}, False),
    "byte level": ("llama", byte_level, {"tokenizer_class": "PreTrainedTokenizerFast"}, False),
    "gpt2": ("llama", byte_level, {"tokenizer_class": "GPT2Tokenizer"}, False),
    "gpt2 in parts": ("llama", byte_level, {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}, True),
    "qwen2 in parts": ("qwen2", byte_level, {"tokenizer_class": "Qwen2Tokenizer"}, True),
    "no class": ("qwen3", byte_level, {}, False),
}


def save(folder, name):
    model_type, build, config, early = FOLDERS[name]
    backend = build()
    backend.add_special_tokens([AddedToken(token, normalized=early) for token in SPECIAL])
    backend.add_tokens(ORDINARY)
    bos = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    added = backend.get_added_tokens_decoder()
    files = {"config.json": {"model_type": model_type}}
    if early:
        named = {key: {"content": token, "lstrip": False} for key, token in NAMED.items()}
        files["special_tokens_map.json"] = named | {"additional_special_tokens": SPECIAL[2:]}
        files["added_tokens.json"] = {token.content: index for index, token in added.items()}
        templates = {"default": TEMPLATE, "tool_use": "Tools: " + TEMPLATE}
        config = config | {"chat_template": [{"name": k, "template": v} for k, v in templates.items()]}
    else:
        listed = {index: token.__getstate__() for index, token in added.items()}
        config = config | NAMED | {"added_tokens_decoder": listed}
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    for file, content in (files | {"tokenizer_config.json": config}).items():
        (folder / file).write_text(json.dumps(content))
    if "in parts" in name:
        backend.model.save(str(folder))
    else:
        backend.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module", params=FOLDERS)
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save(folder, request.param)
    return Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)


def texts(*more):
    pieces = [*"ab1 \né😀", "  ", "e\u0301", "11", *ORDINARY, *more]
    return st.lists(st.sampled_from(pieces), max_size=8).map("".join)


def written(tokenizer, tokens, stops=(), prompt=()):
    """The finished output, once it is known that nothing settled along the way had to be taken back."""
    output, shown = Output(tokenizer, (), stops, len(tokens), prompt), []
    for token in tokens:
        output.extend([token])
        shown.append(output.settled)
    assert all(output.text.startswith(earlier) for earlier in shown)
    return output


@settings(max_examples=30)
@given(raw=texts(*SPECIAL[1:]), said=texts(), tools=st.sampled_from([None, [{"name": "add"}]]))
def test_prompts_get_the_same_ids(pair, raw, said, tools):
    ours, theirs = pair
    assert ours.encode(raw) == theirs.encode(raw)
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": said}}}
    messages = [
        {"role": "system", "content": said},
        {"role": "assistant", "content": "", "reasoning_content": said, "tool_calls": [call]},
        {"role": "tool", "content": said},
        {"role": "user", "content": said},
    ]
    expected = theirs.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
    assert ours.encode_chat(messages, {"tools": tools}) == expected


@settings(max_examples=40)
@given(data=st.data())
def test_any_tokens_give_the_same_text(pair, data):
    ours, theirs = pair
    likely = theirs.encode("a ab  1\n😀é<think></s>a😀")
    tokens = data.draw(st.lists(st.sampled_from(likely) | st.integers(0, len(theirs) - 1), min_size=1))
    prompt = ours.encode("def one():\na")
    before, whole = (theirs.decode(ids, skip_special_tokens=True) for ids in (prompt, prompt + tokens))
    assert written(ours, tokens, prompt=prompt).text == whole[len(before) :]
    chat = ours.encode_chat([{"role": "user", "content": "a"}])
    assert written(ours, tokens, prompt=chat).text == theirs.decode(tokens, skip_special_tokens=True)


def test_added_tokens_keep_their_ids_and_typed_control_tokens_stay_text(pair):
    ours, _ = pair
    typed, control = "a " + " ".join(ORDINARY + SPECIAL), [*map(ours.id_of, SPECIAL)]
    for role in ("system", "user"):
        plain, ids = (ours.encode_chat([{"role": role, "content": text}]) for text in ("a", typed))
        assert [ids.count(ours.id_of(token)) for token in ORDINARY] == [1, 1, 1]
        assert [ids.count(each) for each in control] == [plain.count(each) for each in control]


def test_the_bytes_of_a_texts_tokens_are_its_utf8(pair):
    ours, _ = pair
    ids = ours.encode_reply("a😀 a\né")
    assert b"".join(map(ours.token_bytes, ids)).lstrip() == "a😀 a\né".encode()
    assert b"\x9f" in map(ours.token_bytes, ids)
    assert ours.token_bytes(ours.id_of("</s>")) == ours.token_bytes(10_000) == b""


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<|observation|>", "ab"), ("b<|observation|>", "a"), ("<s>1", "ab"), ("s>", "ab1a")],
)
def test_a_stop_string_may_name_a_special_token(pair, stop, text):
    ours, _ = pair
    special = "<|observation|>" if "observation" in stop else "<s>"
    output = written(ours, [*map(ours.id_of, ["a", "b", special, "1", "a"])], [stop])
    assert (output.text, output.hit_stop_string) == (text, text != "ab1a")
    assert ours.decode(output.token_ids) == text


def test_sentencepiece_keeps_an_indent_and_marks_a_broken_character(tmp_path):
    save(tmp_path, "sentencepiece")
    tokenizer = Tokenizer.load(tmp_path)

    def answer(*pieces, stops=()):
        options, checkpoint = Options(max_tokens=len(pieces), stop=stops), open_checkpoint("tiny")
        checkpoint = replace(checkpoint, tokenizer=tokenizer)
        output = Request(tokenizer.encode("def one():\n"), options, checkpoint, "threshold").output
        output.extend(map(tokenizer.id_of, pieces))
        return output

    assert answer("▁▁▁▁", *"return", "▁1").text == "    return 1"
    assert answer("<0x0A>", "<0xE2>", "▁a").text == "\ufffd\ufffd a"
    assert answer("a", "<0x0A>", "<0xE2>", stops=("\n",)).token_ids == [tokenizer.id_of("a")]
