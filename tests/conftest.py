import os

import pytest
import torch
from hypothesis import settings

from redraft.engine.request import Request

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps Ray on loopback, on Linux too
torch.set_num_threads(1)  # the test models are too small to share out


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def fed_spans(monkeypatch):
    """Every span that a request is advanced by, in order."""
    spans, advance = [], Request.advance

    def recording(request, span, prediction):
        spans.append(span)
        advance(request, span, prediction)

    monkeypatch.setattr(Request, "advance", recording)
    return spans
