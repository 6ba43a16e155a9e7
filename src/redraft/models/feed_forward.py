"""The second half of a layer: a gated MLP, or a mixture of them. Each gives parts for `Ops` to add up."""

from torch import Tensor, nn

from redraft.kernels import reference
from redraft.models.config import Activation, MoEConfig
from redraft.models.layers import ExpertLinear, Linear, Router
from redraft.models.ops import Activations, Ops
from redraft.models.roles import NO_ROLES, Roles


class MLP(nn.Module):
    def __init__(self, hidden_size: int, width: int, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.gate_up = Linear(hidden_size, width, width)
        self.down = Linear(width, hidden_size)

    def forward(self, x: Activations, ops: Ops, roles: Roles = NO_ROLES) -> list[Activations]:
        return [ops.output_linear(self.down, ops.gated_linear(self.gate_up, x, self.activation))]


class MoE(nn.Module):
    def __init__(self, hidden_size: int, config: MoEConfig, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.router = Router(hidden_size, config)
        self.held, self.count = config.held, len(config.held or range(config.experts))
        self.experts_gate_up = ExpertLinear(self.count, hidden_size, config.width, config.width)
        self.experts_down = ExpertLinear(self.count, config.width, hidden_size)
        self.shared = MLP(hidden_size, config.shared_width, activation) if config.shared_width else None

    def forward(self, x: Activations, ops: Ops, roles: Roles = NO_ROLES) -> list[Activations]:
        return ops.moe(self, x, roles.routing_blocks)

    def mix(self, x: Tensor, router_input: Tensor, blocks: Tensor | None) -> Tensor:
        return (self._mix_held if self.held else self._mix)(x, *self.router(router_input, blocks))

    def _mix(self, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        return reference.mix_experts(
            x, weights, experts, self.count, self.experts_gate_up, self.experts_down, self.activation
        )

    def _mix_held(self, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        """A shard's part of the sum: each choice that falls on it is mixed as a position of its own."""
        assert self.held
        own = experts - self.held.start
        rows, choices = ((own >= 0) & (own < self.count)).nonzero(as_tuple=True)
        outputs = x.new_zeros(*experts.shape, x.shape[1])
        if len(rows):
            outputs[rows, choices] = self._mix(
                x[rows], weights[rows, choices, None], own[rows, choices, None]
            )
        return outputs.sum(dim=1)
