"""OpenAI's /v1/chat/completions and /v1/completions."""

import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from redraft.checkpoint.tokenizer import Tokenizer
from redraft.llm import Prompt
from redraft.server.apis.reply import Reply, event
from redraft.server.backend import Call, Token, Update
from redraft.server.errors import ApiError
from redraft.server.protocol import MAX_CHOICES, Body, ConversationBody, Items, Json, Strict, schema_of, takes

LEAST_LOGPROB = -9999.0  # JSON has no infinity
Prompts = Annotated[
    str | Items[str] | Items[int] | Items[Items[int]],
    takes("prompt", "text, a list of integer token ids, or a list of either"),
]


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Function(Strict):
    name: str
    arguments: str | Json = "{}"


class ToolCall(Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None

    def plain(self) -> Json:
        content = self.content
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in content) if isinstance(content, list) else content,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.model_dump() for call in self.tool_calls or ()] or None,
            "tool_call_id": self.tool_call_id,
        }
        # An assistant may have said nothing, as when it only called a tool.
        empty = {"content": ""} if self.role == "assistant" else {}
        return empty | {key: value for key, value in message.items() if value is not None}


class ChoicesBody(Body):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    response_format: Json | None = None
    top_logprobs: int | None = None
    diffusing: bool = False

    @model_validator(mode="after")
    def check_diffusing(self) -> Self:
        if self.diffusing and not self.stream:
            raise ApiError(400, "diffusing needs stream: true", "diffusing")
        return self

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs)

    def translated(self) -> Json:
        schema = schema_of(self.response_format, "response_format")
        return super().translated() | {"json_schema": schema, "trace": self.diffusing}


class ChatBody(ChoicesBody, ConversationBody):
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    tools: Items[Json] | None = None
    tool_choice: str | Json | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None  # vLLM's clients turn it off to continue a message

    def prompts(self) -> Sequence[Prompt]:
        if self.add_generation_prompt == self.continue_final_message:
            problem = "add_generation_prompt must be the opposite of continue_final_message; leave it out"
            raise ApiError(400, problem, "add_generation_prompt")
        return [[message.plain() for message in self.messages]]

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or super().wants_logprobs

    def translated(self) -> Json:
        thinking = self.thinking_if(self.reasoning_effort != "none" if self.reasoning_effort else None)
        return super().translated() | thinking | {"max_tokens": self.max_completion_tokens}


class CompletionBody(ChoicesBody):
    prompt: Prompts
    suffix: str | None = None
    logprobs: int | None = Field(None, ge=0, le=20)

    def prompts(self) -> Sequence[Prompt]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None or super().wants_logprobs

    def translated(self) -> Json:
        return super().translated() | {"top_logprobs": self.logprobs or None}


class ChoicesReply(Reply):
    def __init__(self, call: Call, body: ChoicesBody, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(call)
        self.body, self.tokenizer, self.chat = body, tokenizer, isinstance(body, ChatBody)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self.header = {
            "id": f"{'chatcmpl' if self.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_kind if self.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._tokens = 0  # given so far
        self._calls: Counter[int] = Counter()  # given so far, by each choice that has begun

    async def whole(self) -> Json:
        choices = [self._choice(update) async for update in self.call.updates()]
        return self.header | {
            "choices": sorted(choices, key=lambda each: each["index"]),
            "usage": self._usage(),
        }

    async def events(self) -> AsyncIterator[str]:
        wanted = self.body.stream_options
        try:
            async for update in self.call.updates():
                chunk = self.header | {"choices": [self._choice(update)]}
                if wanted.continuous_usage_stats:
                    chunk["usage"] = self._counts()
                elif wanted.include_usage:
                    chunk["usage"] = None
                yield event(chunk)
        except ApiError as error:
            yield event(error.body())
            return
        if wanted.include_usage:
            yield event(self.header | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _counts(self) -> Json:
        prompt, answer = self.call.prompt_tokens, self._tokens
        return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        results = self.call.results
        cached = sum(result.cached_tokens for choice, result in results.items() if choice % self.body.n == 0)
        return self._counts() | {
            "prompt_tokens_details": {"cached_tokens": cached},
            "forwards": sum(result.forwards for result in results.values()),
            "seconds": max(result.seconds for result in results.values()),
        }

    def _choice(self, update: Update) -> Json:
        self._tokens += len(update.tokens)
        content = self._message(update) if self.chat else {"text": update.news.text}
        reason = update.result.finish_reason if update.result else None
        choice: Json = {
            "index": update.choice,
            "logprobs": self._logprobs(update.tokens) if self.body.wants_logprobs else None,
            "finish_reason": "tool_calls" if reason == "stop" and self._calls[update.choice] else reason,
        }
        return choice | content | ({"step": update.frame} if update.frame else {})

    def _message(self, update: Update) -> Json:
        news, streams = update.news, self.body.stream
        message: Json = {} if update.choice in self._calls else {"role": "assistant"}
        message["content"] = None if news.tool_calls and not news.text else news.text
        if news.reasoning:
            message["reasoning_content"] = news.reasoning
        if news.tool_calls:
            numbered = enumerate(news.tool_calls, self._calls[update.choice])
            message["tool_calls"] = [call | {"index": index} if streams else call for index, call in numbered]
        self._calls[update.choice] += len(news.tool_calls)
        return {"delta" if streams else "message": message}

    def _logprobs(self, tokens: list[Token]) -> Json:
        chosen = [self._scored(token.id, token.logprob) for token in tokens]
        likeliest = [[self._scored(*each) for each in token.likeliest] for token in tokens]
        pairs = list(zip(chosen, likeliest, strict=True))
        if self.chat:
            return {"content": [own | {"top_logprobs": others} for own, others in pairs]}
        return {
            "tokens": [each["token"] for each in chosen],
            "token_logprobs": [each["logprob"] for each in chosen],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in [*others, own]} for own, others in pairs
            ],
            "text_offset": [token.offset for token in tokens],
        }

    def _scored(self, token: int, logprob: float) -> Json:
        """Part of a character has bytes, but no text of its own."""
        piece = self.tokenizer.token_bytes(token)
        text = piece.decode(errors="replace") or self.tokenizer.special.get(token, "")
        return {"token": text, "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(piece)}
