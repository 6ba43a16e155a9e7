"""One DiffusionGemma request, in Redraft and in transformers, on the same random weights and the same steps.

Random weights never settle, so both take every step of every canvas. The engines take turns.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from functools import partial

import torch
import transformers

from redraft import LLM
from redraft.checkpoint.checkpoint import ASSETS
from redraft.checkpoint.shapes import DIFFUSION_GEMMA_SMALL
from redraft.cli.progress import print_table

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def write_checkpoint(folder, args):
    text = DIFFUSION_GEMMA_SMALL | {"vocab_size": args.vocabulary}
    vision = VISION | {"model_type": "gemma4_vision", "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.DiffusionGemmaConfig(text_config=text, vision_config=vision, canvas_length=256)
    torch.manual_seed(0)
    model = transformers.DiffusionGemmaForBlockDiffusion._from_config(
        config, dtype=getattr(torch, args.dtype)
    )
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(ASSETS / "tiny" / name, folder)
    return model.eval()


def redraft(llm, args, prompt):
    decoder = f"entropy_bound:steps={args.steps}"
    [result] = llm.generate([prompt], max_tokens=args.max_tokens, decoder=decoder, ignore_eos=True)
    assert result.steps == args.steps * -(-args.max_tokens // 256)


def peer(model, experts, args, prompt):
    model.set_experts_implementation(experts)
    output = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=args.max_tokens,
        max_denoising_steps=args.steps,
        eos_token_id=None,
    )
    assert output.sequences.shape[1] >= len(prompt) + args.max_tokens


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--vocabulary", type=int, default=DIFFUSION_GEMMA_SMALL["vocab_size"])
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        model, llm = write_checkpoint(folder, args), LLM(folder, device="cpu")
    engines = {"Redraft": partial(redraft, llm)}
    engines |= {f"transformers, {each}": partial(peer, model, each) for each in ("grouped_mm", "eager")}
    seconds = {name: [] for name in engines}
    for _ in range(args.repeats + 1):
        prompt = torch.randint(4, 1500, (args.prompt_tokens,)).tolist()
        for name, answer in engines.items():
            start = time.perf_counter()
            answer(args, prompt)
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(own[1:]) for name, own in seconds.items()}
    print(*llm.machine.values(), llm.dtype, f"transformers {transformers.__version__}", sep="; ")
    rows = [[name, f"{own:.2f}", f"{own / medians['Redraft']:.2f}x"] for name, own in medians.items()]
    print_table(["", "seconds", "Redraft's speed-up"], rows, 1)
