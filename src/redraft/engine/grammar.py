"""Compiles a request's constraint. Only requests that have one import this module, and so llguidance."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from redraft.checkpoint.checkpoint import Checkpoint
from redraft.checkpoint.reply_grammar import reply_grammar
from redraft.checkpoint.tokenizer import Tokenizer
from redraft.checkpoint.tools import Tools
from redraft.decoding.constraint import Constraint
from redraft.decoding.json_schema import prepared
from redraft.engine.options import Options, check_constraint_size
from redraft.errors import RedraftError, one_line, require

SPECIAL_MARK = b"\xff"  # how llguidance tells a special token from text


def compile_constraint(
    options: Options, checkpoint: Checkpoint, chat_prompt: Sequence[int] | None, tools: Tools | None
) -> Constraint | None:
    """Compiles in the calling thread, mostly without the GIL, and only once for the same grammar."""
    name, answer = options.constraint_name, _answer_grammar(options)
    grammars = [answer | {"name": "answer"}] if answer else []
    if chat_prompt is not None and (
        reply := reply_grammar(checkpoint.tokenizer, chat_prompt, tools, "@answer" if answer else None)
    ):
        name = "tools" if tools and not name else name
        check_constraint_size("tools", reply)
        grammars.insert(0, {"lark_grammar": reply})
    if not grammars:
        return None
    config, end_ids = checkpoint.config, frozenset(checkpoint.stop_ids)
    require(end_ids, f"{checkpoint.name} names no end token, so it cannot end a constrained answer")
    require(not options.ignore_eos, f"{name} and ignore_eos contradict each other; leave one out")
    vocabulary = _vocabulary(checkpoint.tokenizer, config.vocab_size, end_ids, config.mask_id)
    matcher = _matcher(vocabulary, json.dumps({"grammars": grammars}), name)
    truncates = options.top_p < 1 or options.top_k > 0 or options.min_p > 0
    return Constraint(matcher.deep_copy(), end_ids, truncates and options.temperature > 0)


def check_without_model(options: Options) -> None:
    """Refuses what it can before a model is loaded. A grammar may name tokens, so it has to wait."""
    if (answer := _answer_grammar(options)) and not options.grammar:
        failed, messages = LLMatcher.validate_grammar_with_warnings(json.dumps({"grammars": [answer]}))
        if failed:
            raise RedraftError(f"cannot enforce {options.constraint_name}: {_explained(messages[0])}")


def _answer_grammar(options: Options) -> dict[str, Any] | None:
    if options.json_schema is not None:
        return {"json_schema": prepared(options.json_schema)}
    if options.regex is not None:
        return {"lark_grammar": f"start: /{regex_to_lark(options.regex)}/"}
    if options.choices is not None:
        return {"lark_grammar": "start: " + " | ".join(map(json.dumps, options.choices))}
    if options.grammar is not None:
        try:
            return {"lark_grammar": any_to_lark(options.grammar)}
        except Exception as error:  # the converter raises nothing narrower
            raise RedraftError(f"grammar is neither Lark nor GBNF ({one_line(error)}); correct it") from None
    return None


@lru_cache(maxsize=64)
def _matcher(vocabulary: LLTokenizer, grammar: str, name: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    # A trial step shows a grammar that allows nothing, or one in which a token cannot be taken back.
    allowed = int.from_bytes(matcher.compute_bitmask(), "little")
    trial, token = matcher.deep_copy(), (allowed & -allowed).bit_length() - 1
    if not trial.is_error() and token not in vocabulary.eos_tokens and trial.consume_token(token):
        trial.rollback(1)
    if trial.is_error():
        raise RedraftError(f"cannot enforce {name}: {_explained(trial.get_error())}")
    return matcher


def _explained(error: str) -> str:
    if keywords := re.search(r"Unimplemented keys: \[(.*?)\]", error):
        return f"the keyword {keywords[1]} is not supported; leave it out"
    if "oneOf" in error:
        return 'the keyword "oneOf" is supported only if no value can fit two of its options; use "anyOf"'
    if "is not present in a registry" in error:
        return f'"$ref" must point into the schema itself ({error.partition(" is not")[0]}); copy it in'
    if error.startswith("NoExtension"):
        return "no text that this model can write satisfies it; correct it"
    first, *rest = error.splitlines()
    return " ".join([first, *(line for line in rest if line.startswith("error:"))])[:300] + "; change that"


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: Tokenizer, size: int, end_ids: frozenset[int], mask_id: int | None) -> LLTokenizer:
    return _Vocabulary(tokenizer, size, end_ids, mask_id).compiled


class _Vocabulary:
    """A tokenizer as llguidance reads one. A token's bytes are just what it adds to an answer's text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: frozenset[int], mask_id: int | None) -> None:
        self.tokenizer, self.eos_token_id = tokenizer, min(end_ids)
        special = {index: f"<[{index}]>" for index in end_ids} | tokenizer.special
        self.tokens = [
            SPECIAL_MARK + special[index].encode() if index in special else tokenizer.token_bytes(index)
            for index in range(size)
        ]
        if mask_id is not None:
            self.tokens[mask_id] = b""  # which no grammar allows
        self.special_token_ids = [index for index in special if index < size and index != mask_id]
        self._encode = lru_cache(maxsize=4096)(self._encode_exactly)
        self.compiled = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(end_ids))

    def __call__(self, text: str) -> list[int]:
        return self._encode(text)

    def _encode_exactly(self, text: str) -> list[int]:
        """Forced text gets the tokens that the model is used to, unless a normalizer changes it."""
        ids = self.tokenizer.encode_continuation(self.tokenizer.escape(text))
        if (
            max(ids, default=0) < len(self.tokens)
            and b"".join(self.tokens[at] for at in ids) == text.encode()
        ):
            return ids
        return self.compiled.greedy_tokenize(text) if hasattr(self, "compiled") else []
