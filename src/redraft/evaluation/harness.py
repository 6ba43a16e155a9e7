"""The model `redraft` for lm-evaluation-harness.

Importing this registers it. `python -m redraft.evaluation.harness` is the harness's own command with it.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

from rich.console import Console
from rich.progress import track

from redraft.engine.extent import DEFAULT_MAX_TOKENS
from redraft.engine.options import Options, parse_options
from redraft.engine.request import Request
from redraft.errors import needs_extra, require
from redraft.evaluation.likelihood import Likelihood
from redraft.llm import LLM

with needs_extra("eval"):
    import lm_eval.models  # noqa: F401 (the harness lists its own models only while it has none)
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

log = logging.getLogger(__name__)

# What the commands published with the harness, LLaDA and DMax call our settings.
OTHER_NAMES = {
    "model_path": "pretrained",
    "max_gen_toks": "max_tokens",
    "gen_length": "max_tokens",
    "block_length": "block_size",
}
# The engine batches for itself, and never runs a checkpoint's code.
NOT_NEEDED = ("batch_size", "max_batch_size", "trust_remote_code")
SHORTEST_ANSWER = 256  # the harness's own default limit
DEFAULT_SAMPLES = 128  # as LLaDA and Dream


@register_model("redraft")
class RedraftLM(LM):
    """Takes `LLM`'s settings and `generate`'s options. In a decoder's spec, ; may stand for a comma."""

    def __init__(self, pretrained: str | None = None, **arguments: Any) -> None:
        super().__init__()
        given = {
            OTHER_NAMES.get(key, key): value for key, value in arguments.items() if key not in NOT_NEEDED
        }
        if model := given.pop("pretrained", pretrained):
            given["model"] = model
        self.max_length: int | None = given.pop("max_length", None)
        self.check_greedy = given.pop("is_check_greedy", True)
        samples = given.pop("mc_num", DEFAULT_SAMPLES)
        require(type(samples) is int and samples > 0, f"mc_num must be a positive integer, not {samples!r}")
        require(not given.pop("cfg", 0), "there is no classifier-free guidance here; leave cfg out")
        self.options = {key.name: given.pop(key.name) for key in fields(Options) if key.name in given}
        if decoder := self.options.get("decoder"):
            self.options["decoder"] = str(decoder).replace(";", ",")
        if given.get("device") == "cuda:0":  # the harness's default, with or without a GPU
            del given["device"]
        self.llm = LLM(**given)
        self.context = min(self.llm.config.context, self.max_length or self.llm.config.context)
        self.likelihood = Likelihood(self.llm, samples, self.options.get("seed") or 0)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        texts, arguments = [""] * len(requests), [request.args for request in requests]
        pending = (self._request(prompt, self._options(asked)) for prompt, asked in arguments)
        for index, result in self.llm.run(pending):
            texts[index] = result.text
            self.cache_hook.add_partial("generate_until", arguments[index], result.text)
        return texts

    def _request(self, prompt: str, options: Options) -> Request:
        """Fits it into the context. As with the harness's own models, a prompt loses its start if it must."""
        ids, context = self.llm.tokenizer.encode(prompt), self.context
        wanted = options.max_tokens or SHORTEST_ANSWER
        longest_prompt = context - min(wanted, SHORTEST_ANSWER, context // 2)
        ids = _keep_end(ids, longest_prompt)
        return self.llm.request(ids, replace(options, max_tokens=min(wanted, context - len(ids))))

    def _options(self, asked: dict[str, Any]) -> Options:
        # Where the task names no limit the model's own holds, which for DMax is its authors' 2,048.
        settings: dict[str, Any] = dict(
            normalize_gen_kwargs(asked, DEFAULT_MAX_TOKENS[self.llm.config.attention])
        )
        del settings["do_sample"]  # it has set the temperature
        settings |= {
            "stop": [*filter(None, settings.pop("until"))],
            "max_tokens": settings.pop("max_gen_toks"),
        }
        return parse_options(settings | self.options)

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """Each continuation's log-likelihood, and whether greedy decoding gives it."""
        scores, room = [], self.likelihood.longest_text(self.context)
        for request in _with_progress(requests, disable_tqdm):
            prompt, target = self._encode_pair(*request.args)
            require(
                len(target) < room,
                f"a continuation of {len(target)} tokens does not fit the context of {self.context}; "
                "use a loglikelihood_rolling task",
            )
            prompt = _keep_end(prompt, room - len(target))
            scores.append(self.likelihood.score(prompt, target, self.check_greedy))
            self.cache_hook.add_partial("loglikelihood", request.args, scores[-1])
        return scores

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        """Each whole text's, in windows that predict every token once."""
        totals: list[float] = []
        predicted = self.likelihood.longest_text(self.context) - 1
        for request in _with_progress(requests, disable_tqdm):
            ids = self.llm.tokenizer.encode_rendered(request.args[0])
            windows = map(
                make_disjoint_window, get_rolling_token_windows(ids, self._opening_id, predicted, 1)
            )
            totals.append(sum(self.likelihood.score(prompt, target, False)[0] for prompt, target in windows))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """As with the harness's own models, spaces that end the context belong to the continuation."""
        tokenizer, stripped = self.llm.tokenizer, context.rstrip()
        if not stripped:
            return [self._opening_id], tokenizer.encode_rendered(context + continuation)
        prompt, whole = tokenizer.encode(stripped), tokenizer.encode(context + continuation)
        if whole[: len(prompt)] == prompt:
            return prompt, whole[len(prompt) :]
        # A token spans the join, and cutting there would leave part of the continuation unscored.
        return prompt, tokenizer.encode_continuation(context[len(stripped) :] + continuation)

    @property
    def _opening_id(self) -> int:
        """What a text's first token is predicted from."""
        tokenizer = self.llm.tokenizer
        named = (tokenizer.id_of(tokenizer.named_tokens.get(name)) for name in ("bos_token", "eos_token"))
        return next((index for index in named if index is not None), self.llm.checkpoint.stop_ids[0])

    @property
    def tokenizer_name(self) -> str:
        return self.llm.checkpoint.name

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """For the harness's record of the run."""
        return self.llm.tokenizer.template

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without `add_generation_prompt`, the last message is the start of the answer."""
        if add_generation_prompt:
            return self.llm.tokenizer.render_chat(chat_history)
        return self.llm.tokenizer.render_chat(chat_history[:-1]) + chat_history[-1]["content"]


def _with_progress(requests: Sequence[Any], disable: bool) -> Iterable[Any]:
    return track(requests, "Scoring", console=Console(stderr=True), disable=disable)


def _keep_end(ids: list[int], most: int) -> list[int]:
    if len(ids) > most:
        log.warning("a prompt of %d tokens was cut to its last %d, to fit", len(ids), most)
    return ids[-most:]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
