"""The model `redraft` for lm-evaluation-harness, for generation tasks.

Importing this registers it. `python -m redraft.evaluation.harness` is the harness's own command with it.
"""

import logging
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NoReturn

from redraft.engine.options import Options, parse_options
from redraft.engine.request import DEFAULT_MAX_TOKENS, Request
from redraft.errors import RedraftError, needs_extra
from redraft.llm import LLM

with needs_extra("eval"):
    import lm_eval.models  # noqa: F401 (the harness lists its own models only while it has none)
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs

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
        self.options = {key.name: given.pop(key.name) for key in fields(Options) if key.name in given}
        if decoder := self.options.get("decoder"):
            self.options["decoder"] = str(decoder).replace(";", ",")
        if given.get("device") == "cuda:0":  # the harness's default, with or without a GPU
            del given["device"]
        self.llm = LLM(**given)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        texts, arguments = [""] * len(requests), [request.args for request in requests]
        pending = (self._request(prompt, self._options(asked)) for prompt, asked in arguments)
        for index, result in self.llm.run(pending):
            texts[index] = result.text
            self.cache_hook.add_partial("generate_until", arguments[index], result.text)
        return texts

    def _request(self, prompt: str, options: Options) -> Request:
        """Fits it into the context. As with the harness's own models, a prompt loses its start if it must."""
        ids = self.llm.tokenizer.encode(prompt)
        context = min(self.llm.config.context, self.max_length or self.llm.config.context)
        wanted = options.max_tokens or SHORTEST_ANSWER
        longest_prompt = context - min(wanted, SHORTEST_ANSWER, context // 2)
        if len(ids) > longest_prompt:
            log.warning("a prompt of %d tokens was cut to its last %d, to fit", len(ids), longest_prompt)
            ids = ids[-longest_prompt:]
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

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> NoReturn:
        raise RedraftError("a diffusion model has no exact likelihood; use a generate_until task")

    loglikelihood_rolling = loglikelihood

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


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
