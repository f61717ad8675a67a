"""Each kind of embedder and reranker through a stack, beside sentence-transformers."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from splitfire.loading.source import resolve_model
from support.cli import invoke
from support.cluster import Gateway, address_of
from support.embedders import (
    E5,
    ODD_TEXTS,
    RERANKER,
    change,
    cosines,
    embed,
    mixed_texts,
    post,
    random_qwen3_embedding,
    random_xlm_roberta,
    scores,
    write_modules,
)
from support.stack import FREE_PORTS, running, serve, wait_for

pytestmark = pytest.mark.full

TEXTS = [*ODD_TEXTS, *mixed_texts(20, most_words=40)]
LONG = " ".join(mixed_texts(30))


def oracle_of(folder, kind="SentenceTransformer"):
    import sentence_transformers

    return getattr(sentence_transformers, kind)(str(folder), device="cpu", model_kwargs={"dtype": "float32"})


def test_e5():
    with serve(model=E5) as stack:
        ours = embed(stack, [*TEXTS, LONG], truncate_prompt_tokens=-1)
    assert cosines(ours, oracle_of(resolve_model(E5)).encode([*TEXTS, LONG])).min() > 0.9999


def test_the_real_reranker():
    oracle, query = oracle_of(resolve_model(RERANKER), "CrossEncoder"), "How does the store evict blocks?"
    with serve(model=RERANKER) as stack:
        ours = scores(stack, query, TEXTS)
        assert np.allclose(ours, oracle.predict([(query, each) for each in TEXTS]), atol=2e-3)
        assert np.array_equal(ours, [scores(stack, query, each)[0] for each in TEXTS])
        for long_query, document in [(query, LONG), (LONG, query), (LONG, LONG[50:]), (LONG[50:], LONG)]:
            cut = scores(stack, long_query, [document], truncate_prompt_tokens=-1)
            assert np.allclose(cut, oracle.predict([(long_query, document)]), atol=2e-3)
        assert scores(stack, query, "one two three", max_tokens_per_doc=2) == scores(stack, query, "one two")
        _, answer = post(stack, "/v1/rerank", query=query, documents=[{"text": each} for each in TEXTS], top_n=3)
        best = np.argsort(-ours)[:3]
        assert [(each["index"], each["document"]["text"]) for each in answer["results"]] == [
            (at, TEXTS[at]) for at in best
        ]
        for path, body, cause in [
            ("/v1/rerank", {"query": query, "documents": ["a", LONG]}, "tokens with the query"),
            ("/v1/embeddings", {"input": "a"}, "is a reranker, and gives no embeddings"),
            ("/v1/completions", {"prompt": "a"}, "is a reranker, and generates no text"),
        ]:
            status, answer = post(stack, path, **body)
            assert (status, cause in answer["error"]["message"]) == (400, True)


@pytest.mark.parametrize("pooling", ["cls_token", "max_tokens", "mean_sqrt_len_tokens", "lasttoken"])
def test_xlm_roberta_with_each_pooling(pooling, tmp_path):
    folder = random_xlm_roberta(tmp_path / "old")
    write_modules(folder, pooling, normalises=False, max_tokens=150)
    change(folder / "sentence_bert_config.json", do_lower_case=pooling == "cls_token")
    change(folder / "config_sentence_transformers.json", prompts={"passage": "Text: "}, default_prompt_name="passage")
    oracle = oracle_of(folder)
    if pooling == "max_tokens":  # in the files' newest form, and packed
        oracle.save(str(tmp_path / "new"))
        folder = tmp_path / "packed"
        assert invoke("pack", tmp_path / "new", folder).status == 0
    with serve("--max-num-batched-tokens=64", model=folder) as stack:
        ours = embed(stack, [*TEXTS, LONG], truncate_prompt_tokens=-1)
    assert np.allclose(ours, oracle.encode([*TEXTS, LONG]), atol=2e-3)


def test_an_xlm_roberta_reranker_has_a_sigmoid(tmp_path):
    folder = random_xlm_roberta(tmp_path / "old", "XLMRobertaForSequenceClassification", num_labels=1)
    oracle, documents = oracle_of(folder, "CrossEncoder"), [*TEXTS, LONG]
    oracle.save(str(tmp_path / "new"))
    with serve(model=tmp_path / "new") as stack:
        ours = scores(stack, TEXTS[0], documents, truncate_prompt_tokens=-1)
        logits = scores(stack, TEXTS[0], documents, truncate_prompt_tokens=-1, use_activation=False)
    assert np.allclose(ours, oracle.predict([(TEXTS[0], each) for each in documents]), atol=1e-4)
    assert np.allclose(ours, 1 / (1 + np.exp(-logits)))


@pytest.mark.parametrize(
    "changes", [{}, {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}], ids=["full", "windows"]
)
def test_qwen3_embedding(changes, tmp_path, monkeypatch):
    """With fp32 inputs, which a CPU without bf16 has. In so narrow a model, bf16's rounding could hide a fault."""
    monkeypatch.setenv("SPLITFIRE_CPU_ISA", "portable")
    folder, texts = random_qwen3_embedding(tmp_path, **changes), [*TEXTS, LONG[:1500], LONG[:1400]]
    oracle = oracle_of(folder)
    with serve(model=folder) as stack:
        ours = embed(stack, texts)
        assert cosines(ours, oracle.encode(texts)).min() > 0.9999
        assert cosines(embed(stack, texts, prompt_name="query"), oracle.encode_query(texts)).min() > 0.9999
        assert cosines(embed(stack, LONG * 2, truncate_prompt_tokens=-1), oracle.encode([LONG * 2])) > 0.9999
        assert stack.service("prefill")["blocks_in_use"] == 0
    flags = ("--max-num-batched-tokens=50", "--max-num-seqs=3", "--threads=1")
    with serve(*flags, model=folder) as stack, ThreadPoolExecutor(6) as pool:
        assert np.array_equal(np.concatenate(list(pool.map(lambda text: embed(stack, text), texts))), ours)


def test_a_real_decoder_as_an_embedder(model_folder, tmp_path):
    write_modules(folder := shutil.copytree(model_folder, tmp_path / "embedder"), "lasttoken")
    texts = [text for text in TEXTS if text.strip()]
    with serve(model=folder) as stack, ThreadPoolExecutor(6) as pool:
        ours = embed(stack, texts)
        assert np.array_equal(np.concatenate(list(pool.map(lambda text: embed(stack, text), texts))), ours)
    assert cosines(ours, oracle_of(folder).encode(texts)).min() > 0.9999


def test_services_that_are_started_alone_share_a_batch_and_survive_a_death(tmp_path):
    write_modules(folder := random_xlm_roberta(tmp_path), "mean_tokens")
    batch = np.random.default_rng(0).integers(5, 200, (4000, 200)).tolist()
    with running("prefill", str(folder), "--port=0") as first, running("prefill", str(folder), "--port=0") as second:
        workers = f"--prefill={address_of(first)},{address_of(second)}"
        with running("gateway", str(folder), *FREE_PORTS, workers, "--drain-timeout=0") as command:
            gateway = Gateway(command)

            def computed():
                return [each["prompt_tokens_computed"] for each in gateway.status()["services"][1:]]

            expected, before = embed(gateway, batch), computed()
            assert min(before) > 0
            os.kill(first.process.pid, signal.SIGSTOP)
            with ThreadPoolExecutor(1) as pool:
                pending = pool.submit(embed, gateway, batch)
                wait_for(lambda: computed()[1] > before[1])
                first.process.kill()
                assert np.array_equal(pending.result(), expected)
            assert gateway.service("gateway")["failovers"] > 0
    with running("decode", str(folder), "--port=0") as decode:
        assert decode.process.wait(60) == 1
        assert "so run `splitfire prefill`" in decode.log()


def test_a_chat_model_gives_no_embeddings(stack):
    for path, body in [("/v1/embeddings", {"input": "a"}), ("/v1/rerank", {"query": "a", "documents": ["b"]})]:
        status, answer = post(stack, path, **body)
        assert (status, "generates text" in json.dumps(answer)) == (400, True)
