"""OPUT's throughput beside the plain method's: python benchmarks/training.py [MODEL] [--max-length N]

The plain method pads every example to the full length, feeds both copies whole under a dense mask, holds
all of its logits, and runs a rollout for every example. Both share one model, optimizer and precision.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

import numpy as np
import torch
import torch.nn.functional as F

from redraft.checkpoint.shapes import SHAPE_PREFIX, open_shape
from redraft.training.recipe import load_recipe
from redraft.training.trainer import Trainer
from redraft.utils.devices import describe_machine, peak_memory


class ShapeTrainer(Trainer):
    def describe_source(self):
        model = self.recipe.model
        return open_shape(model)[0] if model.startswith(SHAPE_PREFIX) else super().describe_source()

    def open_weights(self):
        model = self.recipe.model
        return open_shape(model)[1] if model.startswith(SHAPE_PREFIX) else super().open_weights()


def plain_step(trainer):
    """One example a forward, as DMax's own trainer runs."""
    model, device, length = trainer.trainable.model, trainer.parallel.device, trainer.recipe.max_length
    positions = torch.arange(length, device=device)
    blocks = positions // model.config.block_size
    same, earlier = blocks[:, None] == blocks, blocks[:, None] > blocks
    mask = torch.cat([torch.cat([same, earlier], 1), torch.cat([same & earlier, same | earlier], 1)])

    def attend(*qkv):
        q, k, v = (x.transpose(0, 1)[None] for x in qkv)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1)

    def logits(noisy, clean):
        attends = [attend] * len(model.layers)
        return model.head(model(torch.cat([noisy, clean]), None, positions.repeat(2), attends, positions))

    for index in trainer.order[trainer.step]:
        example = trainer.examples[index % len(trainer.examples)]
        clean = F.pad(torch.from_numpy(example.tokens).long(), (0, length - len(example.tokens))).to(device)
        reply = positions >= example.prompt_length
        masked = reply & (torch.rand(length, device=device) < 0.75)
        noisy = clean.masked_fill(masked, model.config.mask_id)
        with torch.no_grad(), trainer.trainable.autocast():
            guesses = logits(noisy, clean).argmax(dim=-1)
        noisy = torch.where(masked, guesses, noisy) if index >= len(trainer.examples) else noisy
        targets = clean.masked_fill(~reply | (positions >= len(example.tokens) + 32), -100)
        with trainer.trainable.autocast():
            F.cross_entropy(logits(noisy, clean), targets).backward()
    trainer.optimizer.clip()
    trainer.optimizer.step(trainer.step)
    trainer.step += 1


def tokens_per_second(trainer, step, steps):
    """The same batches twice, of which the first pass builds the kernels."""
    for _ in range(2):
        trainer.step, start = 0, time.perf_counter()
        for _ in range(steps):
            step(trainer)
        trainer.optimizer.clip()  # waits for the device
        seconds = time.perf_counter() - start
    return sum(trainer.order.lengths[trainer.order[index]].sum() for index in range(steps)) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="random:llada2-mini-3")
    parser.add_argument("--max-length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=8, help="which make one epoch")
    args = parser.parse_args()

    # Log-normal, with a median of a sixth of the limit. Each digit is a token.
    lengths = np.random.default_rng(0).lognormal(np.log(args.max_length / 6), 0.7, 4 * args.steps)
    prompt = args.max_length // 20
    replies = lengths.clip(8, args.max_length - 2 * prompt).astype(int)
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"prompt": "1" * prompt, "response": "".join(map(str, range(n)))[:n]} for n in replies]
        Path(folder, "rows.json").write_text(json.dumps(rows))
        paths = {"model": args.model, "data": f"{folder}/rows.json", "output": f"{folder}/out"}
        trainer = ShapeTrainer(load_recipe(**paths, max_length=args.max_length))
    device = trainer.parallel.device
    print(*describe_machine(device).values(), f"; replies of {replies.min()} to {replies.max()} tokens")
    ours = tokens_per_second(trainer, Trainer.train_step, args.steps)
    print(
        f"Redraft: {ours:,.0f} tokens/s with {trainer.plan}; {peak_memory(device) / 1e9:.1f} GB used, "
        f"{trainer.budget.needed(trainer.plan) / 1e9:.1f} GB allowed for",
        flush=True,
    )
    plain = tokens_per_second(trainer, plain_step, args.steps)
    print(f"plain: {plain:,.0f} tokens/s, so Redraft is {ours / plain:.1f}x as fast")


if __name__ == "__main__":
    main()
