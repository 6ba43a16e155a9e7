import numpy as np
import pytest
import torch

from redraft.kernels.sampling import Sampling, noise_offsets, reduce_logits

PROBABILITIES = torch.tensor([0.1, 0.5, 0.05, 0.2, 0.15])
DRAWS = 20_000


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "weights"),
    [
        (0, 1, 0, [0, 1, 0, 0, 0]),
        (1e-30, 1, 0, [0, 1, 0, 0, 0]),
        (1, 1, 0, PROBABILITIES),
        (0.5, 1, 0, PROBABILITIES**2),
        (1, 0.8, 0, [0, 0.5, 0, 0.2, 0.15]),
        (1, 1e-9, 0, [0, 1, 0, 0, 0]),
        (1, 1, 2, [0, 0.5, 0, 0.2, 0]),
    ],
)
def test_samples_follow_the_distribution_and_confidence_is_untempered(temperature, top_p, top_k, weights):
    offsets = torch.from_numpy(noise_offsets(7, np.arange(DRAWS), np.zeros(DRAWS, np.int64)))
    sampling = Sampling(
        *(torch.full([DRAWS], float(value)) for value in (temperature, top_p, top_k)), offsets
    )
    tokens, confidence, top_tokens, top_confidence = reduce_logits(
        PROBABILITIES.log().repeat(DRAWS, 1), sampling, None
    )

    expected = torch.as_tensor(weights) / sum(weights)
    shares = tokens.long().bincount(minlength=5) / DRAWS
    torch.testing.assert_close(shares, expected, atol=0.012, rtol=0)
    assert (shares[expected == 0] == 0).all()
    torch.testing.assert_close(confidence, PROBABILITIES[tokens.long()])
    assert (top_tokens == 1).all() and torch.allclose(top_confidence, torch.tensor(0.5))


def test_noise_depends_on_seed_position_and_remasks_alone():
    positions, never = np.arange(50), np.zeros(50, np.int64)
    offsets = noise_offsets(1, positions, never)
    assert (noise_offsets(1, positions[20:], never[20:]) == offsets[20:]).all()
    assert (
        len({*offsets, *noise_offsets(2, positions, never), *noise_offsets(1, positions, never + 1)}) == 150
    )
