"""dLLM-Cache, a baseline for bidirectional models. It runs one request at a time, off the fast path."""

from functools import partial
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.engine.request import Request
from redraft.models.ops import PLAIN, Rotation
from redraft.models.rope import layer_rotations
from redraft.models.transformer import Layer, Transformer
from redraft.runner.packing import PackedStep

UPDATED_SHARE = 0.25
# The steps between refreshes of the prompt and of the answer: the paper's, for LLaDA and for Dream.
INTERVALS, SHIFTED_INTERVALS = (50, 7), (100, 8)


class FeatureCaches:
    """One for each request, for as long as it lives."""

    def __init__(self) -> None:
        self._caches: WeakKeyDictionary[Request, FeatureCache] = WeakKeyDictionary()

    @torch.inference_mode()
    def hidden(self, model: Transformer, dtype: torch.dtype, request: Request, step: PackedStep) -> Tensor:
        """The final hidden states of the scored rows of `step`, which feeds this request's whole canvas."""
        if request not in self._caches:
            self._caches[request] = FeatureCache(
                model, request.canvas.length, request.canvas.prompt_length, dtype
            )
        intervals = request.options.refresh_every or (SHIFTED_INTERVALS if model.config.shift else INTERVALS)
        due = (request.steps % interval == 0 for interval in intervals)
        tokens, beliefs, rows = (
            torch.from_numpy(each).to(model.frequencies.device)
            for each in (step.tokens, step.beliefs, step.rows)
        )
        return self._caches[request].hidden(tokens, beliefs, *due)[rows]


class FeatureCache:
    """Keeps each layer's keys, values and outputs, and recomputes the positions whose values moved most."""

    def __init__(self, model: Transformer, length: int, prompt_length: int, dtype: torch.dtype) -> None:
        config, device = model.config, model.frequencies.device
        self.model, self.prompt_length = model, prompt_length
        self.positions = torch.arange(length, device=device)
        self.rotations = layer_rotations(config, model.frequencies, self.positions, PLAIN)
        self.kv = [
            torch.zeros(2, length, spec.kv_heads, spec.head_dim, device=device, dtype=dtype)
            for spec in config.layer_specs
        ]
        self.updates = torch.zeros(config.layers, length, config.hidden_size, device=device)

    def hidden(
        self, tokens: Tensor, beliefs: Tensor | None, whole_prompt: bool, whole_answer: bool
    ) -> Tensor:
        x = self.model.embedding(tokens, beliefs)
        prompt, answer = self.positions.tensor_split([self.prompt_length])
        for index, layer in enumerate(self.model.layers):
            assert isinstance(layer, Layer)
            rows = self.positions
            if index > 0:
                moved = answer if whole_answer else self._moved_most(layer, x, answer, self.kv[index][1])
                rows = torch.cat([prompt, moved]) if whole_prompt else moved
            if len(rows):
                rotation = Rotation(*(each[rows] for each in self.rotations[index] if each is not None))
                self._recompute(layer, index, x[rows], rotation, rows)
            x = x + self.updates[index]
        return self.model.norm(x)

    def _moved_most(self, layer: Layer, x: Tensor, answer: Tensor, values: Tensor) -> Tensor:
        fresh = layer.attention.qkv(layer.attention_norm(x[answer]))[:, -values[0].numel() :]
        similarity = F.cosine_similarity(fresh.float(), values[answer].flatten(1).float())
        values[answer] = fresh.to(values.dtype).unflatten(1, values.shape[1:])
        return answer[similarity.topk(int(UPDATED_SHARE * len(answer)), largest=False).indices]

    def _recompute(self, layer: Layer, index: int, x: Tensor, rotation: Rotation, rows: Tensor) -> None:
        self.updates[index, rows] = layer(x, rotation, partial(_attend, self.kv[index], rows), None) - x


def _attend(kv: Tensor, rows: Tensor, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """The whole canvas is one block, so no window hides any of it."""
    kv[0, rows], kv[1, rows] = k.to(kv.dtype), v.to(kv.dtype)
    q, k, v = (each.transpose(0, 1)[None] for each in (q.to(kv.dtype), *kv))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)[0].transpose(0, 1)
