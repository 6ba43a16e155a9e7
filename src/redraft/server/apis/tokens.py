"""/tokenize and /detokenize, as vLLM has them."""

from redraft.checkpoint.tokenizer import Tokenizer
from redraft.checkpoint.tools import parse_tools, template_arguments
from redraft.errors import require
from redraft.server.apis.completions import Message
from redraft.server.protocol import ForModel, Items, Json


class TokenizeBody(ForModel):
    prompt: str | None = None
    add_special_tokens: bool = True  # to a prompt; a template writes its own
    messages: Items[Message] | None = None
    tools: Items[Json] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    return_token_strs: bool = False

    def answer(self, tokenizer: Tokenizer, context: int) -> Json:
        ids = self._ids(tokenizer)
        texts = list(map(tokenizer.backend.id_to_token, ids)) if self.return_token_strs else None
        return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": texts}

    def _ids(self, tokenizer: Tokenizer) -> list[int]:
        require((self.prompt is None) != (self.messages is None), "give either prompt or messages")
        if self.prompt is not None:
            return (tokenizer.encode if self.add_special_tokens else tokenizer.encode_rendered)(self.prompt)
        messages = [message.plain() for message in self.messages or ()]
        arguments = template_arguments(self.chat_template_kwargs, parse_tools(self.tools))
        if self.add_generation_prompt or self.continue_final_message:
            return tokenizer.encode_chat(
                messages, arguments, continue_final_message=self.continue_final_message
            )
        return tokenizer.encode_rendered(tokenizer.render_escaped(messages, arguments, reply=False))


class DetokenizeBody(ForModel):
    tokens: Items[int]

    def answer(self, tokenizer: Tokenizer, vocab_size: int) -> Json:
        known = all(0 <= token < vocab_size for token in self.tokens)
        require(known, f"tokens must be integers from 0 to {vocab_size - 1}")
        return {"prompt": tokenizer.backend.decode(self.tokens, skip_special_tokens=False)}
