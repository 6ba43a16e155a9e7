import pytest
import torch
import torch.nn.functional as F

from redraft.kernels import cpu, quantization


@pytest.mark.parametrize("rows", [1, 33])
@pytest.mark.parametrize("float32_output", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_packed_products_match_the_reference(dtype, float32_output, rows, monkeypatch):
    monkeypatch.setattr(quantization, "SLICE_ELEMENTS", 1)
    torch.manual_seed(0)
    weight, bias, x = torch.randn(100, 64).to(dtype), torch.randn(100).to(dtype), torch.randn(rows, 64)
    product = cpu.pack(weight, bias, None, float32_output)
    if product is None:
        pytest.skip("this CPU has no packed route for the dtype")
    result = product(x)
    assert result.dtype == torch.float32 or not float32_output
    tolerance = 1e-4 if result.dtype == torch.float32 else 0.2
    torch.testing.assert_close(
        result.float(), F.linear(x, weight.float(), bias.float()), atol=tolerance, rtol=0
    )
