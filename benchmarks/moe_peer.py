"""One forward of a block through `llada2-mini-3`, in Redraft and in DMax's code, with the same routing.

Both read one checkpoint. Its `expert_bias` favours some experts, so that a block touches as many as a real
model's does. Each forward ends with every position's top token and its confidence. DMax's code runs in an
interpreter of its own, since it needs transformers 4.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file

BLOCK, FAVOURED, BLOCKS = 32, 90, 12


def write_checkpoint(folder):
    from redraft.checkpoint.shapes import open_shape
    from redraft.checkpoint.weights import read_all
    from redraft.training.output import copy_description, save_weights

    checkpoint, weights = open_shape("random:llada2-mini-3")
    shape, moe, tensors = checkpoint.config, checkpoint.config.moe, read_all(weights)
    for name in (name for name in tensors if name.endswith("expert_bias")):
        group = moe.experts // moe.groups
        tensors[name] = (torch.arange(moe.experts) % group < FAVOURED / moe.groups).bfloat16()
    tensors["model.word_embeddings.weight"] *= 50  # or attention's mean would make all positions route alike
    copy_description(checkpoint.folder, folder)
    save_weights(tensors, folder)
    config = {
        "model_type": "llada2_moe", "vocab_size": shape.vocab_size, "hidden_size": shape.hidden_size,
        "num_hidden_layers": shape.layers, "num_attention_heads": shape.heads, "head_dim": shape.head_dim,
        "num_key_value_heads": shape.kv_heads, "intermediate_size": shape.mlp_width, "use_qkv_bias": False,
        "use_bias": False, "max_position_embeddings": shape.context, "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta, "partial_rotary_factor": 0.5, "first_k_dense_replace": 1,
        "num_experts": moe.experts, "num_experts_per_tok": moe.top_k, "moe_intermediate_size": moe.width,
        "num_shared_experts": 1, "n_group": moe.groups, "topk_group": moe.top_groups, "use_qk_norm": True,
        "routed_scaling_factor": moe.scale, "mask_token_id": shape.mask_id, "pad_token_id": 0,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))


@torch.inference_mode()
def measure(predict, routers, chosen):
    """The median seconds, the experts that a layer touches, and the top tokens."""
    blocks = torch.randint(4, 100_000, (BLOCKS, BLOCK), generator=torch.Generator().manual_seed(0)).tolist()
    touched, seconds = [], []
    hooks = [
        router.register_forward_hook(lambda _, __, out: touched.append(len(out[chosen].unique())))
        for router in routers
    ]
    tokens = [token for block in blocks for token in predict(block)]
    for hook in hooks:
        hook.remove()
    for block in blocks * 2:
        start = time.perf_counter()
        predict(block)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), statistics.fmean(touched), tokens


def redraft(folder):
    from redraft import LLM
    from redraft.kernels.sampling import Reduced
    from redraft.models.layers import Router
    from redraft.runner.packing import pack_text

    runner = LLM(folder, device="cpu").engine.runner

    def predict(block):
        return runner.run(pack_text(block, runner.model.config))[0][Reduced.TOP_TOKEN].tolist()

    return measure(predict, [each for each in runner.model.modules() if isinstance(each, Router)], chosen=1)


def dmax(folder, clone):
    # Its training framework is imported, but plays no part in this forward.
    framework = MagicMock(is_liger_kernel_available=lambda: False)
    for name in ("", ".ops", ".distributed", ".distributed.parallel_state", ".utils", ".utils.import_utils"):
        sys.modules[f"veomni{name}"] = framework
    sys.path.insert(0, f"{clone}/dFactory/models")
    from llada2_moe.modeling_llada2_moe import LLaDA2MoeConfig, LLaDA2MoeGate, LLaDA2MoeModelLM
    from transformers.modeling_utils import no_init_weights

    config = LLaDA2MoeConfig(
        **json.loads(Path(folder, "config.json").read_text()), attn_implementation="sdpa"
    )
    with no_init_weights():
        model = LLaDA2MoeModelLM._from_config(config, torch_dtype=torch.bfloat16).eval()
    model.load_state_dict(load_file(f"{folder}/model.safetensors"))
    sees_all = torch.zeros(1, 1, BLOCK, BLOCK, dtype=torch.bfloat16)

    def predict(block):
        logits = model(torch.tensor([block]), attention_mask=sees_all, use_cache=False).logits[0]
        return logits.float().softmax(dim=-1).max(dim=-1).indices.tolist()

    return measure(predict, [each for each in model.modules() if isinstance(each, LLaDA2MoeGate)], chosen=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", help="A clone of czg1225/DMax.")
    parser.add_argument("--peer-python", default=sys.executable, help="One with transformers 4.")
    parser.add_argument("--peer-only", metavar="FOLDER", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer_only:
        print(json.dumps(dmax(args.peer_only, args.clone)))
        sys.exit()

    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(Path(scratch))
        command = [args.peer_python, __file__, args.clone, "--peer-only", scratch]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        theirs, ours = json.loads(printed.splitlines()[-1]), redraft(scratch)
    for name, (seconds, touched, _) in (("Redraft", ours), ("DMax's code", theirs)):
        print(f"{name}: {1000 * seconds:.1f} ms, with {touched:.1f} experts a layer")
    agreeing = statistics.fmean(one == other for one, other in zip(ours[2], theirs[2], strict=True))
    print(f"{theirs[0] / ours[0]:.2f}x as fast; {agreeing:.0%} of top tokens agree")
