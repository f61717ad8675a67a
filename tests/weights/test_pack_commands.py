import filecmp
import re
import signal
import subprocess
import sys

import pytest
from safetensors import safe_open

from splitfire.errors import ConfigError
from splitfire.loading.checkpoint import open_checkpoint
from splitfire.loading.packed.packing import pack_folder, unpack_folder
from support.checkpoints import bf16, contents, write_model
from support.stack import MODEL

MAIN = "from splitfire.cli.main import main; main()"
# The real command, but it signals itself once some of the weights have been written.
INTERRUPTED = f"""
import os, rich.progress
rich.progress.Progress.update = lambda *_, completed, total: completed > total / 2 and os.kill(os.getpid(), {{}})
{MAIN}
"""


def splitfire(*arguments, program=MAIN, **options):
    command = [sys.executable, "-P", "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def assert_refused(result, message):
    assert result.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*\n", result.stderr), result.stderr


@pytest.fixture
def sources(tmp_path):
    """Each command's input."""
    original = write_model(tmp_path / "original", {"w": bf16((2048, 256))})
    pack_folder(original, tmp_path / "packed", lambda *_: None)
    (tmp_path / "out").mkdir()
    return {"pack": original, "unpack": tmp_path / "packed"}


@pytest.mark.full
def test_the_real_model_shrinks_by_a_third_and_comes_back(tmp_path, model_folder):
    packed, restored = tmp_path / "packed", tmp_path / "restored"
    result = splitfire("pack", MODEL, packed)
    assert result.returncode == 0, result.stderr
    saved = (
        1 - (packed / "model.packed.safetensors").stat().st_size / (model_folder / "model.safetensors").stat().st_size
    )
    assert saved >= 0.33
    assert re.search(rf"All weight files .* {saved:.2%}", result.stdout)
    assert "269.1/269.1 MB" in result.stderr

    checkpoint = open_checkpoint(packed)
    assert checkpoint.digest() == open_checkpoint(model_folder).digest()
    with safe_open(model_folder / "model.safetensors", "numpy") as truth:
        assert set(checkpoint.tensors) == set(truth.keys())
        for name in checkpoint.tensors:
            assert checkpoint.read(name).tobytes() == truth.get_tensor(name).tobytes()

    assert splitfire("unpack", packed, restored).returncode == 0
    names = sorted(path.name for path in model_folder.iterdir())
    assert sorted(path.name for path in restored.iterdir()) == names
    assert filecmp.cmpfiles(model_folder, restored, names, shallow=False)[0] == names


def test_transformers_finds_no_weights_in_a_packed_folder(sources):
    from transformers import LlamaForCausalLM

    with pytest.raises(OSError, match="no file named"):
        LlamaForCausalLM.from_pretrained(sources["unpack"])


def test_templates_and_licences_are_kept_and_other_weights_are_named(tmp_path, sources):
    original, kept = sources["pack"], ["LICENSE", "additional_chat_templates/tool_use.jinja"]
    left_out = ["consolidated.safetensors", "onnx/model.onnx", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    for name in (*kept, *left_out, ".gitattributes"):
        (original / name).parent.mkdir(exist_ok=True)
        (original / name).write_text(name)
    result = splitfire("pack", original, tmp_path / "out")  # an empty folder will do
    assert f"Left out: {', '.join(name.split('/')[0] for name in left_out)}\n" in result.stdout
    unpack_folder(tmp_path / "out", tmp_path / "new/parent/restored", lambda *_: None)
    restored = contents(tmp_path / "new/parent/restored")
    assert set(restored) == {*kept, "config.json", "tokenizer.json", "model.safetensors"}


@pytest.mark.parametrize("command", ["pack", "unpack"])
def test_nothing_is_overwritten(tmp_path, sources, command):
    (tmp_path / "out/notes").write_text("mine")
    before = contents(tmp_path)
    for target in (tmp_path / "out", tmp_path / "out/notes", sources[command]):
        assert_refused(splitfire(command, sources[command], target), "already exists")
    assert contents(tmp_path) == before


def test_a_target_that_appears_meanwhile_is_not_overwritten(tmp_path, sources):
    with pytest.raises(ConfigError, match="cannot write"):
        pack_folder(sources["pack"], tmp_path / "out", lambda *_: (tmp_path / "out/notes").write_text("mine"))
    assert contents(tmp_path / "out") == {"notes": b"mine"}


def test_a_second_writer_of_the_same_target_is_refused(tmp_path, sources):
    def compete(done_bytes, total_bytes):
        with pytest.raises(ConfigError, match="another process is writing"):
            pack_folder(sources["pack"], tmp_path / "out", lambda *_: None)

    pack_folder(sources["pack"], tmp_path / "out", compete)
    assert contents(tmp_path / "out") == contents(sources["unpack"])


def test_the_wrong_kind_of_folder_is_refused(tmp_path, sources):
    assert_refused(splitfire("pack", sources["unpack"], tmp_path / "new"), "already packed")
    assert_refused(splitfire("unpack", sources["pack"], tmp_path / "new"), "not a packed folder")
    assert_refused(splitfire("unpack", tmp_path / "nowhere", tmp_path / "new"), "nowhere is missing")
    assert_refused(splitfire("pack", sources["pack"], ".", cwd=tmp_path / "out"), "current folder")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("command", ["pack", "unpack"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.full
def test_an_interrupted_run_leaves_nothing_that_looks_finished(tmp_path, sources, command, number):
    out = tmp_path / "out"
    result = splitfire(command, sources[command], out / "model", program=INTERRUPTED.format(int(number)))
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    if number == signal.SIGKILL:
        (left,) = contents(out)
        assert re.fullmatch(r"\.model\.splitfire-partial/.*\.safetensors", left)
    else:
        assert not list(out.iterdir())

    assert splitfire(command, sources[command], out / "model").returncode == 0
    assert list(out.iterdir()) == [out / "model"]
    assert contents(out / "model") == contents(sources["unpack" if command == "pack" else "pack"])


@pytest.mark.parametrize("command", ["pack", "unpack"])
def test_a_disk_that_fills_up_is_reported_and_leaves_nothing(tmp_path, sources, command):
    limited = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)); {MAIN}"
    result = splitfire(command, sources[command], tmp_path / "out/model", program=limited)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == f"error: cannot write {tmp_path}/out/model: File too large"
    assert not list((tmp_path / "out").iterdir())
