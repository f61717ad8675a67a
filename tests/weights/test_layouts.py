"""Folders as fine-tuning tools leave them."""

import json

import pytest

from splitfire.errors import CheckpointError
from splitfire.files import INDEX, WEIGHTS
from splitfire.loading.checkpoint import open_checkpoint
from splitfire.loading.source import resolve_model
from splitfire.tokenizer.servable import fetch_servable
from support.checkpoints import bf16, write_model, write_safetensors

TENSORS = {name: bf16((4,), seed) for seed, name in enumerate("abc")}


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model", TENSORS, shards=3)


def renamed(folder, pattern, first=1):
    (folder / INDEX).unlink()
    for number, path in enumerate(sorted(folder.glob("*.safetensors")), first):
        path.rename(folder / pattern.format(number))
    return folder


@pytest.mark.parametrize(
    ("pattern", "first"),
    [
        ("model-{:05}-of-00003.safetensors", 1),
        ("model-{:05}-of-000003.safetensors", 0),
        ("model.safetensors-{:05}-of-00003.safetensors", 1),
        ("pytorch_model-{}-of-3.safetensors", 1),
    ],
)
def test_shards_with_no_index_load_and_a_missing_one_is_named(folder, pattern, first):
    digest = open_checkpoint(folder).digest()
    renamed(folder, pattern, first)
    for extra in ("optimizer.safetensors", "value_head.safetensors", "._model-00001-of-00009.safetensors"):
        (folder / extra).write_bytes(b"x")
    assert open_checkpoint(resolve_model(str(folder))).digest() == digest
    (folder / pattern.format(first + 2)).unlink()
    with pytest.raises(CheckpointError, match=f"{pattern.format(first + 2)} is missing"):
        resolve_model(str(folder))


def test_one_file_of_any_name_loads_but_two_sets_are_ambiguous(tmp_path):
    folder = write_model(tmp_path / "model", TENSORS)
    (folder / WEIGHTS).rename(folder / "merged.safetensors")
    assert set(open_checkpoint(folder).tensors) == set(TENSORS)
    for name in ("model-00001-of-00001.safetensors", "model-00001-of-00002.safetensors"):
        write_safetensors(folder / name, TENSORS)
    with pytest.raises(CheckpointError, match="to choose between"):
        resolve_model(str(folder))


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("adapter_config.json", "{}", "LoRA adapter, which is not applied"),
        (INDEX, json.dumps({"weight_map": {"a": "model-00001-of-00009.safetensors"}}), "so it is ignored"),
        (WEIGHTS, None, f"only {WEIGHTS} is loaded"),
    ],
)
def test_what_is_there_and_not_loaded_gets_a_warning(folder, capsys, name, content, warning):
    assert fetch_servable(str(folder), None, None) == folder and not capsys.readouterr().err
    if content:
        (folder / name).write_text(content)
    else:
        write_safetensors(folder / name, TENSORS)
    assert set(open_checkpoint(fetch_servable(str(folder), None, None)).tensors) == set(TENSORS)
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("adapter_config.json adapter_model.safetensors", "is a LoRA adapter for org/base"),
        ("adapter_config.json adapter_model.bin config.json", "is a LoRA adapter for org/base"),
        ("checkpoint-900/config.json checkpoint-1000/config.json", "such as .*checkpoint-1000"),
        ("snapshots/abc/config.json", "such as .*snapshots/abc"),
        ("config.json pytorch_model-00001-of-00002.bin", "a pickle"),
        ("params.json consolidated.safetensors", "Mistral's own format"),
        ("config.json global_step5/x", "sharded training checkpoint"),
        ("model-Q4_0.gguf", "name one, as in .*model-Q4_0.gguf"),
        ("config.json", "has no safetensors weights"),
    ],
)
def test_a_folder_that_is_no_model_is_called_what_it_is(tmp_path, names, message):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"base_model_name_or_path": "org/base"}')
    with pytest.raises(CheckpointError, match=message):
        resolve_model(str(tmp_path))
