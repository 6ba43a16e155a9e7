"""Plain Llama and Qwen models against transformers, on random and on real weights."""

import pytest
import torch
import transformers

from redraft import LLM, RedraftError
from support import random_llama

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 32,
}  # fmt: skip


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", {"rope_parameters": LLAMA3_ROPE}), ("qwen2", {"tie_word_embeddings": True}), ("qwen3", {})],
)
def test_random_weights(model_type, settings, tmp_path):
    model = random_llama(tmp_path, model_type=model_type, **settings)
    llm, ids = LLM(tmp_path), list(range(60))
    torch.testing.assert_close(llm.logits(ids), model(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)
    for options in ({"decoder": "spd"}, {"decoder": "rdd"}, {"block_size": 4}):
        with pytest.raises(RedraftError, match="autoregressive"):
            llm.generate([ids], **options)


def test_smollm2_gives_the_same_greedy_text_alone_and_batched():
    llm = LLM(SMOLLM, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(llm.checkpoint.folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(llm.checkpoint.folder, dtype=torch.float32)
    questions = [
        "What is the capital of France?",
        "Write a haiku about 🌧️ rain.",
        "def fib(n):\n    # finish this",
    ]
    chats = [[{"role": "user", "content": question}] for question in questions]
    expected = []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        assert llm.tokenizer.encode_chat(chat) == inputs["input_ids"][0].tolist()
        output = model.generate(**inputs, max_new_tokens=32, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        expected.append(tokenizer.decode(output, skip_special_tokens=True))

    assert [llm.chat(chat, max_tokens=32)[0].text for chat in chats] == expected
    assert [result.text for result in llm.chat(chats, max_tokens=32)] == expected
