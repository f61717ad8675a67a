"""Fields of OpenAI's and vLLM's that would change the answer, and that we cannot honour. Ignoring one would mislead."""

import json

from splitfire.errors import RequestError
from splitfire.services.gateway.api.fields import Fields

# Each with the values, besides null, that ask for nothing.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"], []),
    "suffix": ("",),
    "web_search_options": (),
    # vLLM's
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "include_stop_str_in_output": (False,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}


def refuse_unsupported(body: Fields) -> None:
    for name, harmless in _HARMLESS.items():
        if (value := body.raw.get(name)) is not None and value not in harmless:
            raise _unsupported(name, f"with any value but {json.dumps(harmless[0])}" if harmless else "by this server")
    if body.get("best_of", int) not in (None, 1, body.get("n", int)):
        raise _unsupported("best_of", "unless it equals n")
    # Benchmarks send min_tokens with ignore_eos, which already keeps a reply going.
    can_end_early = not body.get("ignore_eos", bool) or body.raw.get("stop") or body.raw.get("stop_token_ids")
    if body.get("min_tokens", int) and can_end_early:
        raise _unsupported("min_tokens", "by this server: use ignore_eos")


def _unsupported(name: str, when: str) -> RequestError:
    return RequestError(f"{name} is not supported {when}", field=name)
