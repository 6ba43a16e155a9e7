"""Run inside the ranks of a tensor-parallel model, which import it by name."""

import torch
import torch.distributed as dist


def fail_on_long_steps(runner):
    """On the second rank alone, so that the first is left waiting in a collective."""
    run = runner.run

    def limited(step):
        if dist.get_rank() and len(step.tokens) > 64:
            raise torch.OutOfMemoryError("out of memory")
        return run(step)

    runner.run = limited
