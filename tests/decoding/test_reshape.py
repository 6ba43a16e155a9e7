import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from redraft import LLM, RedraftError, Reshape
from redraft.decoding.decoder import Prediction
from redraft.decoding.traits import ModelTraits
from support import MASK, blank_canvas, edited_copy, golden_llm

DELETE, SPLIT = 90, 91
MODEL = ModelTraits(vocab_size=100, edit_tokens=(DELETE, SPLIT))
RUNNER_UP = 50


def shown_blocks(decoder, script):
    """The block as each step saw it, and as it ended. `script(step, block)` gives tokens and confidences."""
    canvas, shown = blank_canvas(1, model=MODEL), []
    decoding, prediction = decoder.decode(canvas), None
    while True:
        try:
            read = decoding.send(prediction)
        except StopIteration:
            return [*shown, canvas.tokens[2:].tolist()]
        if read.role == "step":
            shown.append(canvas.inputs[2:].tolist())
            columns = [np.broadcast_to(each, 4) for each in script(len(shown) - 1, shown[-1])]
        tokens, confidence = (each[read.positions - 2] for each in columns)
        for entry, bits in (read.allowed or {}).items():
            if not int.from_bytes(bits, "little") >> int(tokens[entry]) & 1:
                tokens[entry] = RUNNER_UP
        prediction = Prediction(tokens, confidence, tokens, confidence)


def then_agreeing(*steps):
    return lambda step, block: (steps[step] if step < len(steps) else block, 0.9)


def test_a_delete_moves_the_rest_left_and_a_split_makes_room_before_its_token():
    script = then_agreeing([1, 2, 3, 4], [1, DELETE, 3, 4], [1, 3, 4, 5], [1, SPLIT, 4, 5], [1, 6, 3, 4])
    assert shown_blocks(Reshape(), script)[1:] == [
        [1, 2, 3, 4], [1, 3, 4, MASK], [1, 3, 4, 5], [1, MASK, 3, 4], [1, 6, 3, 4], [1, 6, 3, 4],
    ]  # fmt: skip


def test_doubtful_masks_are_filled_on_schedule_and_one_more_for_each_that_an_edit_made():
    def masks_left(decoder, first):
        doubt = [0.4, 0.3, 0.2, 0.1]
        blocks = shown_blocks(decoder, lambda step, _: (7 if step else first, doubt))
        return [block.count(MASK) for block in blocks]

    assert masks_left(Reshape(), 7) == [4, 3, 2, 1, 0, 0]
    assert masks_left(Reshape(steps=3), 7) == [4, 2, 1, 0, 0]
    assert masks_left(Reshape(), DELETE) == [4, 4, 2, 0, 0]


def test_a_state_that_repeats_gets_another_token():
    def flipping(step, block):
        return [1, 2, 3, {4: 5, RUNNER_UP: RUNNER_UP}.get(block[3], 4)], 0.9

    assert [block[3] for block in shown_blocks(Reshape(), flipping)] == [MASK, 4, 5, RUNNER_UP, RUNNER_UP]


def test_the_last_step_fills_every_mask_and_writes_no_edit_token():
    script = then_agreeing([1, 2, 3, 4], [DELETE, 2, 3, 4], [2, SPLIT, 4, DELETE])
    assert shown_blocks(Reshape(max_post_steps=2), script)[2:] == [
        [2, 3, 4, MASK],
        [2, RUNNER_UP, 4, RUNNER_UP],
    ]


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 6))
def test_any_model_leaves_only_text(seed, max_post_steps, steps):
    rng = np.random.default_rng(seed)
    blocks = shown_blocks(
        Reshape(max_post_steps=max_post_steps, steps=steps),
        lambda *_: (rng.choice([1, 2, DELETE, SPLIT], 4), rng.random(4)),
    )
    assert set(blocks[-1]) <= {1, 2, RUNNER_UP}


def test_on_llada2_2_every_forward_feeds_whole_routing_blocks(tmp_path, fed_spans):
    config = {"block_size": 8, "expert_capacity": 4, "delete_token_id": 30, "split_token_id": 31}
    llm = LLM(edited_copy("llada2_moe", tmp_path / "model", config), device="cpu")
    assert llm.decoder == Reshape()
    options = {"max_tokens": 12, "ignore_eos": True, "logit_bias": {30: 12, 31: 12}}
    [cached], [uncached] = (llm.generate([[5] * 11], cache=cache, **options) for cache in ("dual", "none"))
    assert cached == uncached and not {30, 31} & set(cached.token_ids)
    llm.generate([[5] * 11], regex="[a-z]{9}", max_tokens=12)
    for decoder in ("rdd", "dream:steps=20", "threshold:sub_block=2"):
        llm.generate([[5] * 11], decoder=decoder, cache="dual", block_size=16, max_tokens=12)
    assert all(span.start % 8 == span.stop % 8 == 0 for span in fed_spans)
    for refused, message in [
        ({"block_size": 12}, "that 8 divides"),
        ({"decoder": "speculative"}, "whole blocks"),
    ]:
        with pytest.raises(RedraftError, match=message):
            llm.generate([[5]], **refused)


def test_other_decoders_never_write_an_edit_token(tmp_path):
    options = {"decoder": "threshold", "max_tokens": 8, "ignore_eos": True}
    [usual] = golden_llm("llada2_moe").generate([[5] * 8], **options)
    delete, split = list(dict.fromkeys(usual.token_ids))[:2]
    config = {"block_size": 8, "expert_capacity": 8, "delete_token_id": delete, "split_token_id": split}
    llm = LLM(edited_copy("llada2_moe", tmp_path / "model", config), device="cpu")
    assert not {delete, split} & set(llm.generate([[5] * 8], **options)[0].token_ids)
    assert {delete, split} & set(
        llm.generate([[5] * 8], logit_bias={delete: 0, split: 0}, **options)[0].token_ids
    )
