"""One checkpoint, and Fast-dLLM and llama.cpp on it. Both are installed elsewhere.

Their Python parts run in an interpreter of their own, without Redraft, since Fast-dLLM needs transformers 4.
"""

import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

PROMPT, OUTPUT, BLOCK, STEPS = 128, 128, 32, 32


def write_checkpoint(folder):
    """`llada-small` in LLaDA's published layout."""
    from redraft.checkpoint.shapes import open_shape
    from redraft.checkpoint.weights import read_all
    from redraft.training.output import copy_description, save_weights

    checkpoint, weights = open_shape("random:llada-small")
    copy_description(checkpoint.folder, folder)
    save_weights(read_all(weights), folder)
    shape = checkpoint.config
    config = {
        "model_type": "llada", "block_type": "llama", "activation_type": "silu", "layer_norm_type": "rms",
        "rope": True, "rope_theta": shape.rope_theta, "include_bias": False, "weight_tying": False,
        "d_model": shape.hidden_size, "n_layers": shape.layers, "n_heads": shape.heads,
        "mlp_hidden_size": shape.mlp_width, "vocab_size": shape.vocab_size,
        "embedding_size": shape.vocab_size,
        "max_sequence_length": shape.context, "rms_norm_eps": shape.norm_eps, "init_device": "meta",
        "mask_token_id": shape.mask_id, "eos_token_id": 0, "pad_token_id": 0,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))


def times(folder, args):
    """(name, seconds of decoding) for each peer that was named."""

    def apart(*arguments):
        command = [args.peer_python or sys.executable, __file__, *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    for dtype in ("float32", "bfloat16") if args.fast_dllm else ():
        yield f"Fast-dLLM, {dtype}", float(apart("fast_dllm", folder, args.fast_dllm, dtype).split()[-1])
    for kind in ("BF16", "Q8_0") if args.llama_cpp else ():
        apart("write_gguf", folder, "model.gguf", kind)
        yield f"llama.cpp, {kind}", llama_cpp(Path(args.llama_cpp), "model.gguf")


def fast_dllm(folder, clone, dtype):
    sys.path.insert(0, f"{clone}/llada")
    from generate import generate_with_dual_cache
    from model.configuration_llada import LLaDAConfig
    from model.modeling_llada import LLaDAModelLM

    config = json.loads(Path(folder, "config.json").read_text())
    model = LLaDAModelLM(LLaDAConfig(**config)).to_empty(device="cpu").to(getattr(torch, dtype)).eval()
    model.load_state_dict(load_file(f"{folder}/model.safetensors"))
    seconds = []
    for _ in range(4 if dtype == "bfloat16" else 2):
        prompt, start = torch.randint(4, 1500, (1, PROMPT)), time.perf_counter()
        with torch.no_grad():
            generate_with_dual_cache(model, prompt, STEPS, OUTPUT, BLOCK, mask_id=config["mask_token_id"])
        seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds[1:]))


def llama_cpp(programs, model):
    """By its own timer, which leaves loading out. It has no KV cache, so each step feeds every position."""
    length = str(PROMPT + OUTPUT)
    command = [
        programs / "llama-diffusion-cli", "-m", model, "-p", "7" * PROMPT, "-ub", length, "-c", length,
        "--diffusion-steps", str(STEPS), "--diffusion-block-length", str(BLOCK), "--temp", "0",
        "-t", str(torch.get_num_threads()),
    ]  # fmt: skip
    finished = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    return float(re.search(r"total time: ([\d.]+) ?ms", finished.stdout + finished.stderr)[1]) / 1000


def write_gguf(folder, path, kind):
    import gguf

    config = json.loads(Path(folder, "config.json").read_text())
    writer, stored = gguf.GGUFWriter(path, "llada"), gguf.GGMLQuantizationType[kind]
    writer.add_context_length(config["max_sequence_length"])
    writer.add_embedding_length(config["d_model"])
    writer.add_block_count(config["n_layers"])
    writer.add_feed_forward_length(config["mlp_hidden_size"])
    writer.add_head_count(config["n_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_diffusion_shift_logits(False)

    tokenizer = json.loads(Path(folder, "tokenizer.json").read_text())["model"]
    tokens = sorted(tokenizer["vocab"], key=tokenizer["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")  # which keeps digits apart, so the prompt's length is known
    writer.add_token_list(tokens + [f"[{n}]" for n in range(len(tokens), config["vocab_size"])])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["merges"]])
    writer.add_mask_token_id(config["mask_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLADA, config["n_layers"])
    for name, tensor in load_file(f"{folder}/model.safetensors").items():
        values, name = tensor.float().numpy(), names.get_name(name, [".weight"])
        if tensor.ndim == 1:
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    {"fast_dllm": fast_dllm, "write_gguf": write_gguf}[sys.argv[1]](*sys.argv[2:])
