"""The host's work for one step of the GPU path (schedule, pack, stage, decide), with the forward stubbed."""

import time

import numpy as np

from redraft import LLM
from redraft.runner.triton_runner import TritonRunner


class StubbedRunner(TritonRunner):
    def _capture(self, buffers):
        rng, reduced = np.random.default_rng(0), buffers.reduced.numpy()
        reduced[::2] = rng.integers(10, 1000, reduced.shape[1])
        reduced[1::2] = rng.beta(4, 1, reduced.shape[1])
        return lambda: None


llm = LLM("tiny", fused=False, device="cpu")
llm.engine.runner = StubbedRunner(llm.engine.runner.model, llm.engine.runner.pool)
for batch in (1, 32):
    for decoder in ("vanilla:steps=6", "threshold", "spd", "rdd"):
        times = []
        for _ in range(5):
            start = time.process_time()
            results = llm.generate([[5] * 96] * batch, decoder=decoder, max_tokens=320)
            times.append(1000 * (time.process_time() - start) / results[0].forwards)
        print(f"batch {batch:2} {decoder:16} {np.median(times):.3f} ms a step")
