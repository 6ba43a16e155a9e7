"""The model `redraft` for lm-evaluation-harness, for generation tasks.

Importing this registers it. `python -m redraft.evaluation.harness` is the harness's own command with it.
"""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from redraft.engine.options import Options, parse_options
from redraft.errors import RedraftError, needs_extra
from redraft.llm import LLM

with needs_extra("eval"):
    import lm_eval.models  # noqa: F401 (the harness lists its own models only while it has none)
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs


@register_model("redraft")
class RedraftLM(LM):
    """Takes `LLM`'s settings and `generate`'s options. In a decoder's spec, ; may stand for a comma."""

    def __init__(
        self, pretrained: str = "tiny", batch_size: object = None, max_batch_size: object = None, **given: Any
    ) -> None:
        super().__init__()
        self.options = {key.name: given.pop(key.name) for key in fields(Options) if key.name in given}
        if decoder := self.options.get("decoder"):
            self.options["decoder"] = str(decoder).replace(";", ",")
        if given.get("device") == "cuda:0":  # the harness's default, with or without a GPU
            del given["device"]
        self.llm = LLM(pretrained, **given)  # which batches for itself, whatever batch_size says

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        texts, arguments = [""] * len(requests), [request.args for request in requests]
        pending = (self.llm.request(prompt, self._options(asked)) for prompt, asked in arguments)
        for index, result in self.llm.run(pending):
            texts[index] = result.text
            self.cache_hook.add_partial("generate_until", arguments[index], result.text)
        return texts

    def _options(self, asked: dict[str, Any]) -> Options:
        settings: dict[str, Any] = dict(normalize_gen_kwargs(asked))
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
