"""What the playground offers for a model: example prompts, and the decoders that suit it."""

import inspect
import tomllib
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from redraft.checkpoint.checkpoint import EMBEDDED, Checkpoint
from redraft.decoding import Decoder, Speculative, available_decoders
from redraft.engine.suitability import is_sequential, why_unsuited

Json = dict[str, Any]
WORDING = tomllib.loads((Path(__file__).parent / "wording.toml").read_text(encoding="utf-8"))
# These ruin a model that was not trained for them. Its own decoder, one of those listed, shows that it was.
NEEDS_TRAINING = {
    "spd": {"spd", "redraft"},
    "redraft": {"spd", "redraft"},
    "edit": {"edit", "reshape", "spd", "redraft"},
}
SELF_DRAFTING_KEYS = ("threshold", "adapter")
# What the model's own decoder is first compared with: the earliest of these that suits.
RIVALS = ("autoregressive", "rdd", "threshold")


def offers(checkpoint: Checkpoint, own: Decoder) -> Json:
    chat = bool(checkpoint.tokenizer.template)
    kind = "toy" if checkpoint.name in EMBEDDED else "chat" if chat else "base"
    others = [
        cls()
        for cls in available_decoders().values()
        if cls.name != own.name and _suits(cls, checkpoint, own)
    ]
    decoders = {decoder.name: _describe(decoder, checkpoint) for decoder in [own, *others]}
    rival = next((name for name in RIVALS if name in decoders and name != own.name), None)
    return {
        "chat": chat,
        "autoregressive": checkpoint.config.autoregressive,
        "drafts": "speculative" in decoders,
        "note": WORDING["models"][kind]["note"],
        "examples": WORDING["models"][kind]["examples"],
        "decoders": list(decoders.values()),
        "compared": [decoders[own.name]["spec"], rival or ""],
    }


def _suits(cls: type[Decoder], checkpoint: Checkpoint, own: Decoder) -> bool:
    config = checkpoint.config
    trained = cls.name not in NEEDS_TRAINING or own.name in NEEDS_TRAINING[cls.name]
    # With blocks of one, a decoder of masks is only a slower way to write from left to right.
    idle = config.autoregressive and not is_sequential(cls)
    return trained and not idle and not why_unsuited(cls, checkpoint, config.block_size)


def _describe(decoder: Decoder, checkpoint: Checkpoint) -> Json:
    """A decoder that the wording does not mention is described by its docstring."""
    settings = sorted(fields(decoder), key=lambda field: bool(field.kw_only))  # as its constructor has them
    if isinstance(decoder, Speculative):
        drafts_itself = not checkpoint.config.autoregressive
        settings = [field for field in settings if (field.name in SELF_DRAFTING_KEYS) == drafts_itself]
    wording, hints = (
        WORDING["shared_settings"] | WORDING["decoders"].get(decoder.name, {}),
        get_type_hints(type(decoder)),
    )
    changed = ",".join(
        f"{field.name}={_spec_text(value)}"
        for field in settings
        if (value := getattr(decoder, field.name)) != field.default
    )
    return {
        "name": decoder.name,
        "summary": wording.get("summary") or str(inspect.getdoc(decoder)).partition("\n\n")[0],
        "spec": f"{decoder.name}:{changed}" if changed else decoder.name,
        "settings": [_control(field, hints[field.name], wording.get(field.name, "")) for field in settings],
    }


def _control(field: Field[Any], hint: Any, meaning: str) -> Json:
    choices = get_args(hint) if get_origin(hint) is Literal else ()
    types = {hint, *get_args(hint)}
    kind = (
        "choice" if choices else "checkbox" if hint is bool else "number" if types & {int, float} else "text"
    )
    return {
        "key": field.name,
        "kind": kind,
        "choices": list(map(_spec_text, choices)),
        "default": _spec_text(field.default),
        "optional": type(None) in types,
        "meaning": meaning,
    }


def _spec_text(value: object) -> str:
    return str(value).lower()
