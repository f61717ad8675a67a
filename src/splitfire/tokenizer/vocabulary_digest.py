"""A hash of what each token id means, by which two services learn whether they share a vocabulary."""

from functools import partial
from pathlib import Path

import orjson

from splitfire.files import TOKENIZER, damaged
from splitfire.kv.keys import digest
from splitfire.loading.memos import remembered
from splitfire.tokenizer.tokenizer_files import TokenizerFiles


def vocabulary_digest(files: TokenizerFiles | None) -> str:
    """Returns a hash of every id's token, added ones included, or "" if there is no tokeniser.

    The files' formatting, the merges and the chat template do not enter it.
    """
    if files is None:
        return ""
    listed = [(token_id, token["content"]) for token_id, token in files.added.items()]
    others = orjson.dumps([files.path.name, listed, [token["content"] for token in files.special]])
    return remembered(digest(b"vocabulary 1", files.data, others), partial(_compute, files)).hex()


def _compute(files: TokenizerFiles) -> bytes:
    if files.path.name == TOKENIZER:
        tokens = _json_tokens(files.path, files.data)
        # As in the library, a new token gets the next free id, whichever id is stated for it.
        known = set(tokens.values())
        listed = dict.fromkeys(token["content"] for token in (*files.added.values(), *files.special))
        tokens |= enumerate((content for content in listed if content not in known), max(tokens, default=-1) + 1)
    else:
        tokens = _tiktoken_tokens(files.path, files.data)
        tokens |= {token_id: token["content"] for token_id, token in files.added.items()}
    ids = sorted(tokens)
    return digest(orjson.dumps(ids), orjson.dumps([tokens[token_id] for token_id in ids]))


def _json_tokens(path: Path, data: bytes) -> dict[int, str]:
    try:
        file = orjson.loads(data)
        vocab = file["model"]["vocab"]
        if isinstance(vocab, list):  # Unigram: a token and its score, in order of id
            vocab = {token: token_id for token_id, (token, _) in enumerate(vocab)}
        tokens = dict(zip(map(int, vocab.values()), vocab, strict=True))
        return tokens | {int(token["id"]): token["content"] for token in file.get("added_tokens") or ()}
    except orjson.JSONDecodeError as error:
        raise damaged(path, f"invalid JSON ({error})") from None
    except (ValueError, TypeError, LookupError, AttributeError):
        raise damaged(path, "model.vocab and added_tokens must give each token an id") from None


def _tiktoken_tokens(path: Path, data: bytes) -> dict[int, str]:
    try:
        words = data.decode("ascii").split()
        return dict(zip(map(int, words[1::2]), words[::2], strict=True))
    except ValueError:
        raise damaged(path, "each line must be a token in base64 and its rank") from None
