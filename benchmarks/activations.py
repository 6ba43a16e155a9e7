"""What a GPU's 8-bit activations cost in quality: activations.py TEXT.jsonl [MODEL] [ROWS]

Runs on any device, through the reference ops. A row's text is its string fields, joined.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from redraft import LLM
from redraft.data.rows import read_rows
from redraft.kernels import eight_bit
from redraft.kernels.quantization import hadamard_rotate, quantize
from redraft.models.layers import Linear
from redraft.quantization import methods


class Rounded(nn.Module):
    def __init__(self, module, method, narrow):
        super().__init__()
        self.prepare, self.bias = hadamard_rotate if method.rotates else torch.clone, module.bias
        encoded = quantize(self.prepare(module.weight), method.name)
        self.weight = eight_bit.as_multiplied(encoded) if narrow else encoded.dequantize()
        self.narrow_dtype = eight_bit.activation_dtype(encoded) if narrow else None

    def forward(self, x):
        x = self.prepare(x)
        if self.narrow_dtype:
            x = eight_bit.dequantize(*eight_bit.quantize(x, self.narrow_dtype))
        return F.linear(x, self.weight, self.bias)


def main(path, name="HuggingFaceTB/SmolLM2-135M-Instruct", rows=16):
    llm = LLM(name, dtype="float32", fused=False, drafter=None)
    texts = ["\n".join(v for v in row.fields.values() if isinstance(v, str)) for row in read_rows(Path(path))]
    prompts, model = [llm.tokenizer.encode(text) for text in texts[: int(rows)]], llm.engine.runner.model

    def log_probabilities():
        return torch.cat([llm.logits(ids) for ids in prompts]).log_softmax(dim=-1)

    exact = log_probabilities()
    linears = {path: module for path, module in model.named_modules() if isinstance(module, Linear)}
    for mode in ("int8", "fp8", "int4"):
        for narrow in (False, True):
            for path, module in linears.items():
                model.set_submodule(path, Rounded(module, methods()[mode].at(path), narrow))
            ours = log_probabilities()
            agreeing = (ours.argmax(dim=-1) == exact.argmax(dim=-1)).float().mean()
            divergence = F.kl_div(ours, exact, reduction="batchmean", log_target=True)
            label = f"{mode}, {'8-bit' if narrow else 'whole'} activations"
            print(f"{label:24} top-1 {agreeing:.1%}, KL {divergence:.4f}, {len(exact)} tokens", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
