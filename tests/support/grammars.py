"""A byte-level tokeniser for tiny models, whose vocabularies may be larger."""

import json

import tokenizers
from tokenizers import decoders, pre_tokenizers

END_TOKENS = ("<|end|>", "<|eot|>")
TOKENS = 280  # at most
_TEXT = ['{"name": "value", "count": 12, "tags": ["a", "b"]}'] * 4


def save_byte_tokenizer(folder):
    """Returns it. Its end tokens have the ids 0 and 1."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), [*END_TOKENS, "<|call|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=TOKENS, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    backend.train_from_iterator(_TEXT, trainer)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 1]}))
    return backend
