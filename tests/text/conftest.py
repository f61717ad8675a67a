import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors


@pytest.fixture(scope="session")
def make_sentencepiece(tmp_path_factory):
    """A folder with a small tokeniser built as Llama 2's is: a mark for spaces, and bytes for what it lacks."""

    def make(*, adds_bos=True, metaspace=False, **config):
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁")]
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theaé", *map("".join, merges)]
        vocab = {token: token_id for token_id, token in enumerate(tokens)}
        backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
        backend.add_special_tokens(tokens[:3])
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()] if metaspace else steps)
        if adds_bos:
            backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        backend.enable_truncation(4096)
        folder = tmp_path_factory.mktemp("sentencepiece")
        backend.save(str(folder / "tokenizer.json"))
        named = {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(named | config))
        return folder

    return make
