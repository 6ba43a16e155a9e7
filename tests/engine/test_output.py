import pytest
from hypothesis import given
from hypothesis import strategies as st

from redraft import LLM, RedraftError
from redraft.checkpoint.checkpoint import open_checkpoint
from redraft.engine.output import Output
from support import DECODERS, FAMILIES, edited_copy, golden_llm, random_prompts

BYTE_LEVEL = open_checkpoint("tiny").tokenizer


@pytest.mark.parametrize("family", ["llada", "dream", "llada2_moe"])
@pytest.mark.parametrize("max_tokens", [1, 31, 32, 33])
def test_max_tokens_holds_exactly(family, max_tokens):
    [result] = golden_llm(family, block_size=32).generate([[5, 6, 7]], max_tokens=max_tokens, ignore_eos=True)
    assert (len(result.token_ids), result.finish_reason, result.prompt_tokens) == (max_tokens, "length", 3)


@pytest.mark.parametrize(("family", "expected"), [("llada", 256), ("sdar", 512 - 3)])
def test_the_default_limit_depends_on_the_attention_and_stays_within_the_context(family, expected):
    [result] = golden_llm(family).generate([[5, 6, 7]], decoder="vanilla:steps=1", ignore_eos=True)
    assert len(result.token_ids) == expected


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("family", ["llada", "sdar"])
def test_seeds(family, decoder):
    def tokens(**options):
        llm = golden_llm(family)
        return llm.generate([[5, 6, 7]], decoder=decoder, max_tokens=40, ignore_eos=True, **options)[
            0
        ].token_ids

    assert tokens(temperature=1, seed=1) == tokens(temperature=1, seed=1) != tokens(temperature=1, seed=2)
    assert tokens(temperature=5) != tokens(temperature=5)
    assert tokens() == tokens()
    assert tokens(seed=1) == tokens(seed=1, temperature=1, top_k=1)
    if not decoder.startswith("rdd"):  # whose re-masking draws on the seed at any temperature
        assert tokens(seed=1) == tokens(seed=2)


@pytest.mark.parametrize("decoder", DECODERS)
def test_a_model_whose_top_logit_is_the_mask_emits_none(decoder, tmp_path):
    def favour_mask(weights):
        weights["model.embed_tokens.weight"][:, 0] = 1000
        weights["model.norm.weight"][0] = 1
        weights["lm_head.weight"][135, 0] = 1000

    llm = LLM(edited_copy("sdar", tmp_path / "model", tensors=favour_mask))
    assert (llm.logits([1, 135, 135]).argmax(dim=-1) == 135).all()
    for temperature in (0, 1):
        [result] = llm.generate(
            [[1]], decoder=decoder, max_tokens=12, temperature=temperature, ignore_eos=True
        )
        assert len(result.token_ids) == 12 and 135 not in result.token_ids


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("family", ["llada2_moe", "dream"])
def test_a_mask_token_in_the_prompt_is_ordinary(family, decoder):
    llm, text = golden_llm(family, block_size=32), "What does <|mask|> mean?"
    ids = llm.tokenizer.encode(text)
    assert llm.config.mask_id in ids and len(ids) < 32
    from_text, from_ids = llm.generate(
        [text, ids], decoder=decoder, max_tokens=8, ignore_eos=True, trace=True
    )
    assert from_text.token_ids == from_ids.token_ids and len(from_ids.token_ids) == 8
    assert min(position for step in from_ids.trace for position in step.committed + step.revised) == len(ids)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_joined_stream_is_the_text_and_a_stop_string_only_cuts_it(family, decoder):
    llm, [prompt] = golden_llm(family), random_prompts(1, seed=3)
    options = {"decoder": decoder, "max_tokens": 32, "ignore_eos": True}
    [whole] = llm.generate([prompt], **options)
    assert "".join(llm.stream(prompt, **options)) == whole.text == llm.tokenizer.decode(whole.token_ids)

    stop = llm.tokenizer.decode(whole.token_ids[10:22])  # spans a block boundary
    [cut] = llm.generate([prompt], stop=stop, **options)
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert "".join(llm.stream(prompt, stop=[stop], **options)) == cut.text


@given(
    text=st.text("ab 😀é\n", max_size=20), stops=st.lists(st.text("ab😀", min_size=1, max_size=3), max_size=2)
)
def test_settled_text_never_changes_nor_shows_part_of_a_character_or_stop_string(text, stops):
    tokens = [*BYTE_LEVEL.encode(text), 0]
    output, at_once, shown = Output(BYTE_LEVEL, {0}, stops, 1000), Output(BYTE_LEVEL, {0}, stops, 1000), []
    for token in tokens:
        output.extend([token])
        shown.append(output.settled)
    at_once.extend(tokens)

    assert shown[-1] == output.text == at_once.text
    assert all(output.text.startswith(earlier) for earlier in shown)
    assert not any(stop in output.text for stop in stops)
    assert output.text == text or any(text.startswith(output.text + stop) for stop in stops)


def test_drafts_show_masks_and_end_with_the_result():
    llm, options = golden_llm("llada2_moe"), {"decoder": "spd", "max_tokens": 24, "ignore_eos": True}
    *drafts, last = llm.drafts([5, 6, 7], **options)
    assert any(each.text is None for draft in drafts for each in draft.pending)
    assert any(each.revised for draft in drafts for each in draft.pending)
    assert (last.text, last.pending) == (llm.generate([[5, 6, 7]], **options)[0].text, [])
    assert len(last.result.trace) == len(drafts) + 1


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        (5, {}, "a prompt is text"),
        ([1.5], {}, "token ids"),
        ([-1], {}, "token ids"),
        ("\ud800", {}, "Unicode"),
        ([1] * 500, {"max_tokens": 13}, "context of 512"),
        ([1] * 512, {}, "context of 512"),
        ("hi", {"max_tokens": 0}, "max_tokens must be at least 1"),
        ("hi", {"max_token": 5}, "did you mean 'max_tokens'"),
        ("hi", {"temperature": -1}, "temperature"),
        ("hi", {"top_p": 0}, "top_p"),
        ("hi", {"cache": "all"}, "cache must be 'none' or 'prefix' or 'dual'"),
        ("hi", {"stop": [""]}, "stop string"),
        ("hi", {"stop": [1]}, "stop must be"),
    ],
)
def test_bad_requests(prompt, options, message):
    with pytest.raises(RedraftError, match=message):
        golden_llm("sdar").generate([prompt], **options)
