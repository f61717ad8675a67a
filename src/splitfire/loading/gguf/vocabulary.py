"""Turns a GGUF's `tokenizer.*` keys back into tokenizer.json, tokenizer_config.json and generation_config.json."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from splitfire.loading.gguf.metadata import Metadata
from splitfire.loading.gguf.pre_tokenizers import PRE_TOKENIZERS

Json = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = range(1, 5)  # the types of tokens
_SPACE = "\u2581"  # to SentencePiece
_MAX_PIECE_CHARS = 512  # SentencePiece's own limit
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file has one eos_token_id where the original had a list, so llama.cpp knows the others by their spelling.
_END_TOKENS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<|eom|>", "<|im_end|>", "<|endoftext|>", "<|end|>",
    "</s>", "[EOS]", "[EOT]", "<\uff5cend\u2581of\u2581sentence\uff5c>",
)  # fmt: skip
# These have some of the above with another meaning: </s> is an HTML tag to Gemma, and <|end|> only ends a channel.
_GEMMA_END_TOKENS = ("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>")
_OWN_END_TOKENS = {
    "gemma3": _GEMMA_END_TOKENS,
    "gemma4": _GEMMA_END_TOKENS,
    "gpt-oss": ("<|return|>", "<|call|>", "<|endoftext|>"),
}
_GEMMA4_MARKER = re.compile(r'<\|(\w+|")\|?>|<\w+\|>')  # all are special in the original
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


class GgufVocabulary:
    """A file's tokens, with their types and roles."""

    def __init__(self, metadata: Metadata, vocab_size: int) -> None:
        self._metadata, self._keys = metadata, metadata.under("tokenizer.ggml.")
        keys = self._keys
        if (model := keys.text("model")) not in ("gpt2", "llama", "gemma4"):
            raise keys.error("model", f"{model!r:.80} is not supported, only gpt2 (byte-level BPE), llama and gemma4")
        self._architecture = metadata.text("general.architecture")
        # Without its tokenizer.model, Gemma 3 is converted as if it were byte-level.
        self._model = "gemma4" if model == "gpt2" and keys.text("pre") == "gemma4" else model
        for key in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces", "dna_auto_tags"):
            keys.require(key, False)
        keys.require("precompiled_charsmap", [])
        self._tokens = keys.items("tokens", str)
        if not 0 < len(self._tokens) <= vocab_size:
            raise keys.error("tokens", f"has {len(self._tokens)} items, but the embedding has {vocab_size} rows")
        self._types = keys.items("token_type", int, len(self._tokens))
        if self._model != "gpt2" and self._architecture.startswith("gemma"):
            self._restore_gemma_tokens()
        # The converter pads the vocabulary to the embedding's size.
        self._ids = {
            token: at
            for at, token in enumerate(self._tokens)
            if token and not (token.startswith("[PAD") and self._types[at] != _NORMAL and token == f"[PAD{at}]")
        }
        self._added = [at for at in self._ids.values() if self._types[at] in (_UNKNOWN, _CONTROL, _USER_DEFINED)]

    def tokenizer(self) -> Json:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": at, "content": self._tokens[at], **flags, "special": self._types[at] != _USER_DEFINED}
            for at in sorted(self._added)
        ]
        return {"version": "1.0", "added_tokens": added} | (
            self._bpe() if self._model == "gpt2" else self._sentencepiece()
        )

    def tokenizer_config(self) -> Json:
        config: Json = {}
        for role, key in _ROLES.items():
            # Naming a token makes it special, which an ordinary word must not become.
            if (at := self._id(key)) is not None and (at in self._added or re.fullmatch("<.+>", self._tokens[at])):
                config[f"{role}_token"] = self._tokens[at]
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        templates = {name: self._metadata.text(key) for name, key in keys.items() if self._metadata.has(key)}
        return config | {"chat_template": [{"name": name, "template": text} for name, text in templates.items()]}

    def generation_config(self) -> Json:
        spellings = _OWN_END_TOKENS.get(self._architecture, _END_TOKENS)
        spelt = {self._ids.get(token) for token in spellings}.intersection(self._added)
        ends = spelt | {self._id(key) for key in ("eos", "eot", "eom")}
        if self._architecture == "gpt-oss":  # some of its files give this as the end of a turn
            ends.discard(self._ids.get("<|end|>"))
        config: Json = {"eos_token_id": sorted(at for at in ends if at is not None)}
        sampling = self._metadata.under("general.sampling.")
        config |= {name: sampling.number(key) for key, name in _SAMPLING.items() if sampling.has(key)}
        if sampling.has("top_k"):
            config["top_k"] = max(sampling.count("top_k", least=-1), 0)
        if self._keys.has("suppress_tokens"):
            config["suppress_tokens"] = self._keys.items("suppress_tokens", int)
        return config

    def _restore_gemma_tokens(self) -> None:
        """Undoes what the converter does for llama.cpp's sake: it respells runs of spaces, and unmarks markers."""
        self._tokens, self._types = list(self._tokens), list(self._types)
        for at, token in enumerate(self._tokens):
            if self._types[at] == _USER_DEFINED and not token.strip(" "):
                self._tokens[at] = _SPACE * len(token)
            elif self._architecture == "gemma4" and _GEMMA4_MARKER.fullmatch(token):
                self._types[at] = _CONTROL

    def _bpe(self) -> Json:
        keys, name = self._keys, self._keys.text("pre")
        if name == "refact" and self._architecture in ("granite", "granitemoe"):
            name = "gpt-2"  # Granite does not split digits off, but the converter's sample text does not show that
        if not (pre := PRE_TOKENIZERS.get(name)):
            raise keys.error("pre", f"{name!r:.80} is not supported, only {', '.join(sorted(PRE_TOKENIZERS))}")
        if self._architecture == "smollm3":  # it has Llama 3's tokeniser, which that sample takes for Smaug's
            pre = replace(pre, ignore_merges=True)
        keys.require("add_space_prefix", False)
        return {
            "normalizer": {"type": "NFC"} if keys.flag("normalizer.nfc", pre.nfc) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre.steps()},
            "post_processor": self._post_processor(pre.adds_bos),
            "decoder": pre.steps()[-1],
            "model": {
                "type": "BPE",
                "ignore_merges": pre.ignore_merges,
                "vocab": self._ids,
                "merges": self._listed_merges(),
            },
        }

    def _listed_merges(self) -> list[str]:
        merges, ids = self._keys.items("merges", str), self._ids
        for merge in merges:
            left, _, right = merge.partition(" ")
            if " " in right or left not in ids or right not in ids or left + right not in ids:
                raise self._keys.error("merges", f"has {merge!r:.80}, which does not join two tokens into a third")
        return merges

    def _scored_merges(self) -> list[tuple[str, str]]:
        pieces = {token: at for token, at in self._ids.items() if self._types[at] == _NORMAL}
        scores = list(self._keys.items("scores", float, len(self._tokens)))
        if (
            self._architecture == "gemma3"
        ):  # its runs of white space are made first, and the converter loses their score
            for at in self._added:
                if not self._tokens[at].strip(_SPACE + "\n\t"):
                    pieces[self._tokens[at]], scores[at] = at, 0.0
        if max(map(len, pieces), default=0) > _MAX_PIECE_CHARS:
            raise self._keys.error("tokens", f"has a token of more than {_MAX_PIECE_CHARS} characters")
        return list(_merges(pieces, scores))

    def _sentencepiece(self) -> Json:
        keys, unknown = self._keys, self._id("unknown")
        keys.require("normalizer.nfc", False)
        keys.require("metaspace.prepend_scheme", "first", "always", "never")
        prefixed = keys.flag("add_space_prefix", self._model == "llama")
        scheme = keys.text("metaspace.prepend_scheme", "first") if prefixed else "never"
        decoders = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": int(scheme != "never"), "stop": 0},
        ]
        return {
            "pre_tokenizer": {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False},
            "post_processor": self._post_processor(adds_bos=True),
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {
                "type": "BPE",
                "unk_token": None if unknown is None else self._tokens[unknown],
                "fuse_unk": True,
                "byte_fallback": True,
                "vocab": self._ids,
                "merges": self._scored_merges() if self._model == "llama" else self._listed_merges(),
            },
        }

    def _post_processor(self, adds_bos: bool) -> Json:
        """Returns the template that puts the beginning and end tokens around a text, where the file asks for them."""
        wanted = {"bos": self._keys.flag("add_bos_token", adds_bos), "eos": self._keys.flag("add_eos_token", False)}
        ids = {role: at for role in wanted if wanted[role] and (at := self._id(role)) is not None}
        before, after = ([{"SpecialToken": {"id": role, "type_id": 0}}] * (role in ids) for role in wanted)
        first, second = ([*before, {"Sequence": {"id": name, "type_id": 0}}, *after] for name in "AB")
        tokens = {role: {"id": role, "ids": [at], "tokens": [self._tokens[at]]} for role, at in ids.items()}
        return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": tokens}

    def _id(self, role: str) -> int | None:
        key, default = f"{role}_token_id", _SENTENCEPIECE_IDS.get(role) if self._model == "llama" else None
        if default is None and not self._keys.has(key):
            return None
        return self._keys.count(key, default, least=0, most=len(self._tokens) - 1)


def _merges(pieces: Mapping[str, int], scores: Sequence[float]) -> Iterator[tuple[str, str]]:
    """Yields BPE's merges for SentencePiece, which always joins the two neighbours that make the best-scored piece.

    A file that was converted from a tokenizer.json has one score for all pieces, which are then in the order of rank.
    """
    has_scores = len({scores[at] for at in pieces.values()}) > 1
    cuts = [
        (scores[at] if has_scores else -at, cut, len(piece), piece)
        for piece, at in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    # Runs of spaces have equal scores. SentencePiece then takes the leftmost pair, so the left piece keeps growing.
    for _, cut, _, piece in sorted(cuts, key=lambda each: each[:3], reverse=True):
        yield piece[:cut], piece[cut:]
