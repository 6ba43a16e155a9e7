"""Checks a model against the decoding traces in golden/."""

from redraft.decoding import SPD, Dream, Edit, Factor, Hierarchical, Threshold, Vanilla
from support import FAMILIES, golden_traces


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
    raise KeyError(trace["algorithm"])


TRACES = {
    f"{family}-{trace['name']}": (family, trace)
    for family in FAMILIES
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
        block_size=params["block_length"],
        cache=None if params["cache"] == "block" else params["cache"],
        trace=True,
    )

    assert result.steps == trace["num_steps"]
    assert result.forwards <= trace["num_forwards"]
    for ours, theirs in zip(result.trace, trace["steps"], strict=True):
        tokens = [llm.config.mask_id if token is None else token for token in ours.tokens]
        assert prompt[theirs["start"] : ours.start] + tokens == theirs["tokens"]
    output, eos = trace["output_ids"][: params["gen_length"]], golden_traces(family)["special_ids"]["eos"]
    assert result.token_ids == (output[: output.index(eos)] if eos in output else output)
    assert result.finish_reason == ("stop" if eos in output else "length")
