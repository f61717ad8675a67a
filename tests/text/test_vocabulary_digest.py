import json
import shutil
import subprocess
import sys

import pytest

from splitfire.errors import CheckpointError
from splitfire.tokenizer.tokenizer_files import read_tokenizer_files
from splitfire.tokenizer.vocabulary_digest import vocabulary_digest


@pytest.fixture
def digest_after(make_sentencepiece, tmp_path):
    """The digests of a folder before and after a change to one of its files, which is saved in another layout."""
    folder = shutil.copytree(make_sentencepiece(), tmp_path / "model")

    def digests(name, change):
        before, values = vocabulary_digest(read_tokenizer_files(folder)), json.loads((folder / name).read_text())
        change(values)
        (folder / name).write_text(json.dumps(values, sort_keys=True, indent=3))
        return before, vocabulary_digest(read_tokenizer_files(folder))

    return digests


def swap_two_ids(file):
    vocab = file["model"]["vocab"]
    vocab["t"], vocab["h"] = vocab["h"], vocab["t"]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tokenizer.json", swap_two_ids),
        ("tokenizer.json", lambda file: file["added_tokens"].append({"id": 270, "content": "<new>"})),
        ("tokenizer_config.json", lambda config: config.update(added_tokens_decoder={"270": {"content": "<new>"}})),
    ],
)
def test_another_meaning_for_an_id_changes_the_digest(digest_after, name, change):
    before, after = digest_after(name, change)
    assert before != after


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("tokenizer.json", {"truncation": None}),
        ("tokenizer_config.json", {"chat_template": "{{ messages }}"}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"1": {"content": "<s>"}}}),
    ],
)
def test_formatting_and_settings_do_not(digest_after, name, values):
    before, after = digest_after(name, lambda file: file.update(values))
    assert before == after != ""


def test_a_tiktoken_file_is_told_by_its_ranks(tmp_path):
    def digest(content):
        (tmp_path / "tiktoken.model").write_bytes(content)
        return vocabulary_digest(read_tokenizer_files(tmp_path))

    assert digest(b"YQ== 0\nYg== 1\n") == digest(b"Yg== 1\r\nYQ== 0") != digest(b"YQ== 1\nYg== 0\n")


def test_a_folder_with_no_tokeniser_has_no_digest(tmp_path):
    assert vocabulary_digest(read_tokenizer_files(tmp_path)) == ""


@pytest.mark.parametrize("name", ["tokenizer.json", "tiktoken.model"])
@pytest.mark.parametrize("content", ["version https://git-lfs", '{"model":3}'])
def test_a_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(CheckpointError, match=f"{name} is damaged"):
        vocabulary_digest(read_tokenizer_files(tmp_path))


def test_no_tokeniser_library_is_imported():
    code = "import sys, splitfire.tokenizer.vocabulary_digest\n"
    code += "sys.exit(bool({'tokenizers', 'tiktoken'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
