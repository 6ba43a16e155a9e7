import pytest
import torch
import transformers

from redraft import LLM, RedraftError
from redraft.training.convert import convert
from redraft.training.trainer import Trainer
from redraft.utils.files import locked
from support import GOLDEN

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_smollm2_is_as_fluent_as_it_was_and_still_loads_in_transformers(tmp_path):
    convert(SMOLLM, tmp_path / "out", 8)
    before, after = LLM(SMOLLM), LLM(tmp_path / "out")
    chat = [{"role": "user", "content": "Name three colours."}]
    assert after.chat(chat, max_tokens=12)[0].text == before.chat(chat, max_tokens=12)[0].text
    assert after.config.shift and after.config.mask_id == 49152
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").mask_token_id == 49152
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.vocab_size == 49216


@pytest.mark.parametrize("vocabulary", [["tokenizer.json"], ["vocab.json", "merges.txt"]])
def test_a_model_with_spare_rows_keeps_its_size_and_trains_into_its_block_size(vocabulary, recipe, tmp_path):
    config = transformers.AutoConfig.for_model(
        "qwen2", vocab_size=144, hidden_size=32, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, eos_token_id=132,
    )  # fmt: skip
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "plain")
    for name in (*vocabulary, "tokenizer_config.json"):
        (tmp_path / "plain" / name).write_text(
            (GOLDEN / "sdar" / name).read_text().replace("<|MASK|>", "<|spare|>")
        )
    with pytest.raises(RedraftError, match="redraft convert"):
        Trainer(recipe(model=str(tmp_path / "plain")))

    with locked(tmp_path / "converted"), pytest.raises(RedraftError, match="another run"):
        convert(str(tmp_path / "plain"), tmp_path / "converted", 4)
    convert(str(tmp_path / "plain"), tmp_path / "converted", 4)
    llm = LLM(tmp_path / "converted")
    assert llm.tokenizer.encode("a<|im_end|><|mask|>")[1:] == [134, llm.config.mask_id]
    assert (llm.config.vocab_size, llm.config.block_size) == (144, 1)
    torch.testing.assert_close(
        llm.logits([1, 2, 3])[:, :136], LLM(tmp_path / "plain").logits([1, 2, 3])[:, :136]
    )
    list(Trainer(recipe(model=str(tmp_path / "converted"), objective="masked")).run())
    assert LLM(tmp_path / "out").config.block_size == 4

    with pytest.raises(RedraftError, match="already holds"):
        convert(str(tmp_path / "plain"), tmp_path / "out")
    with pytest.raises(RedraftError, match="diffusion model already"):
        convert(str(tmp_path / "converted"), tmp_path / "again")
