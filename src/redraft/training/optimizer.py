"""AdamW, or Muon beside it, under one schedule."""

import math
import re
from typing import Any

import torch
from torch import nn

from redraft.training.parallel_context import ParallelContext, placed_like, whole
from redraft.training.settings import LoopSettings


class Optimizer:
    """Muon, if chosen, takes the matrices between embedding and head, at AdamW's rate. Norms never decay."""

    def __init__(self, parameters: dict[str, nn.Parameter], recipe: LoopSettings, steps: int) -> None:
        self.parameters, self.recipe, self.steps = parameters, recipe, steps
        muon = {
            name: each
            for name, each in parameters.items()
            if recipe.optimizer == "muon" and each.ndim == 2 and not re.search("embedding|^head", name)
        }
        rest = [each for name, each in parameters.items() if name not in muon]
        groups = [
            {"params": [each for each in rest if each.ndim > 1], "weight_decay": recipe.weight_decay},
            {"params": [each for each in rest if each.ndim == 1], "weight_decay": 0.0},
        ]
        self.parts: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, fused=True)]
        if muon:
            self.parts.append(
                torch.optim.Muon(
                    muon.values(), weight_decay=recipe.weight_decay, adjust_lr_fn="match_rms_adamw"
                )
            )

    def clip(self) -> float:
        """Returns the gradient's norm before clipping."""
        return whole(nn.utils.clip_grad_norm_(self.parameters.values(), self.recipe.clip or math.inf)).item()

    def rate(self, step: int) -> float:
        """Linear warm-up, then level, then a cosine over the last `decay` share of the run."""
        recipe, steps = self.recipe, self.steps
        warmup = recipe.warmup * steps if recipe.warmup < 1 else recipe.warmup
        if step < warmup:
            return recipe.learning_rate * min((step + 1) / warmup, 1)
        decay_start = max(steps * (1 - recipe.decay), warmup)
        decayed = (step - decay_start) / (steps - decay_start) if step > decay_start else 0
        return recipe.learning_rate * (1 + math.cos(math.pi * decayed)) / 2

    def step(self, step: int) -> None:
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = self.rate(step)
            part.step()
            part.zero_grad()

    def collect(self, parallel: ParallelContext) -> dict[str, Any]:
        """Whole tensors, so that a run can resume on another number of processes."""
        saved = [part.state_dict() for part in self.parts]
        for each in saved:
            each["state"] = {
                index: {key: parallel.collect(value) for key, value in moments.items()}
                for index, moments in each["state"].items()
            }
        return {
            "model": {name: parallel.collect(each) for name, each in self.parameters.items()},
            "optimizers": saved,
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(placed_like(parameter, state["model"][name]))
        for part, saved in zip(self.parts, state["optimizers"], strict=True):
            parameters = [each for group in part.param_groups for each in group["params"]]
            placed = {
                index: {key: placed_like(parameters[index], value).clone() for key, value in moments.items()}
                for index, moments in saved["state"].items()
            }
            part.load_state_dict(saved | {"state": placed})
