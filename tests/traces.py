"""Checks a model against the decoding traces in golden/."""

import numpy as np

from redraft.decoding import SPD, Dream, Edit, EntropyBound, Factor, Hierarchical, Threshold, Vanilla
from support import ALL_FAMILIES, golden_traces


def decoder_for(trace):
    params = trace["params"]
    match trace["algorithm"]:
        case "fixed":
            blocks = params["gen_length"] // params["block_length"]
            return Vanilla(params.get("steps_per_block") or params["steps"] // blocks)
        case "threshold" | "dream_threshold":
            return Threshold(params["threshold"])
        case "factor":
            return Factor(params["factor"])
        case "hierarchical":
            return Hierarchical(params["threshold"], params["low_threshold"])
        case "dream_schedule":
            return Dream(params["steps"], params["order"])
        case "edit":
            return Edit(params["threshold"], params["edit_threshold"], params["max_post_steps"])
        case "spd":
            return SPD(params["threshold"])
        case "autoregressive":
            return "autoregressive"
        case "seeded_threshold":
            return f"threshold:threshold={params['threshold'] or 1}"
        case "sub_block_threshold":
            return f"threshold:threshold={params['threshold']},sub_block={params['sub_block_length']}"
        case "self_speculation":
            return f"speculative:threshold={params['threshold']},adapter={params['lora']}"
        case "entropy_bound":
            return replaying(trace)
    raise KeyError(trace["algorithm"])


def replaying(trace):
    """The sampler with the trace's records for its draws. It checks each step as it goes."""
    steps, step = iter(trace["steps"]), {}

    class Replay(EntropyBound):
        def initial(self, canvas, size):
            return np.array(step["upcoming"]["initial"])

        def accept(self, entropy):
            step.update(step["upcoming"], upcoming=next(steps, None))
            np.testing.assert_allclose(entropy, step["entropy"], atol=2e-3, rtol=0)
            accepted = super().accept(entropy)
            assert accepted.tolist() == step["accepted"]
            return accepted

        def sampled(self, canvas, prediction):
            assert prediction.top_tokens.tolist() == step["argmax"]
            return np.array(step["sampled"])

        def noise(self, canvas, size):
            return np.array(step["noise"])

        def temperature(self, index, canvas):
            """Called before each forward."""
            upcoming = step["upcoming"]
            assert (index == 0) == ("initial" in upcoming)
            fed = canvas.inputs[upcoming["start"] :][: canvas.grid.size].tolist()
            assert fed == (step["tokens"] if index else upcoming["initial"])
            return super().temperature(index, canvas)

    step["upcoming"], params = next(steps), trace["params"]
    shared = ("t_max", "t_min", "entropy_bound", "stability_threshold", "confidence_threshold")
    return Replay(params["max_denoising_steps"], **{key: params[key] for key in shared})


TRACES = {
    f"{family}-{trace['name']}": (family, trace)
    for family in ALL_FAMILIES
    for trace in golden_traces(family)["traces"]
}


def check_trace(name, load):
    family, trace = TRACES[name]
    params, prompt = trace["params"], trace["prompt_ids"]
    llm = load(family, attention=params.get("attention"))
    [result] = llm.generate(
        [prompt],
        decoder=decoder_for(trace),
        max_tokens=params["gen_length"],
        block_size=params.get("block_length"),
        cache=None if params.get("cache", "block") == "block" else params["cache"],
        trace=True,
    )

    assert result.steps == trace["num_steps"]
    assert result.forwards <= trace["num_forwards"]
    stops = llm.checkpoint.stop_ids
    for ours, theirs in zip(result.trace, trace["steps"], strict=True):
        tokens = [llm.config.mask_id if token is None else token for token in ours.tokens]
        assert prompt[theirs["start"] : ours.start] + tokens == shown_after(theirs)
    check_rounds(result.trace, trace.get("rounds", []), stops)
    output = trace["output_ids"][: params["gen_length"]]
    end = next((at for at, token in enumerate(output) if token in stops), None)
    assert result.token_ids == output[:end]
    assert result.finish_reason == ("length" if end is None else "stop")


def shown_after(step):
    """DiffusionGemma's noise is traced as no token, and a block ends as its likeliest tokens."""
    if "accepted" not in step:
        return step["tokens"]
    if step.get("exit"):
        return step["argmax"]
    return [token if kept else None for token, kept in zip(step["tokens"], step["accepted"], strict=True)]


def check_rounds(steps, rounds, stops):
    """A round's verdict is in its last step. A confirmed end token counts as the model's own."""
    last_steps = {step.start: step for step in steps}
    assert not rounds or list(last_steps) == [each["start"] for each in rounds]
    for each in rounds:
        step, (_, *draft) = last_steps[each["start"]], each["draft"]
        accepted = min([each["accepted"], *(at for at, token in enumerate(draft) if token in stops)])
        assert step.tokens == each["draft"]
        assert (step.accepted, step.rejected) == (accepted, draft[accepted:])
