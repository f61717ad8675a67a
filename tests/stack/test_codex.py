"""OpenAI's Codex CLI, unmodified, against a real model, in a network that has only loopback."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from splitfire.loading.source import resolve_model
from support.stack import START_LIMIT_S, Stack, running

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CODEX, NODE = shutil.which("codex"), shutil.which("node")
ISOLATED = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
# Only the model and its provider are needed. The rest shrinks the prompt to what so small a model can follow.
CONFIG = """
model = "local"
model_provider = "splitfire"
model_providers.splitfire = { name = "Splitfire", base_url = "http://127.0.0.1:8000/v1", wire_api = "responses" }

model_instructions_file = "instructions.md"
include_environment_context = false
include_permissions_instructions = false
skills.include_instructions = false
agents.enabled = false
features = { goals = false, view_image = false }
tools.experimental_request_user_input.enabled = false
"""
INSTRUCTIONS = (
    "You are a helpful AI assistant with access to the following tools. When a tool is required to answer the user's "
    "query, respond with <|tool_call|> followed by a JSON list of tools used."
)


@pytest.mark.full
@pytest.mark.skipif(not (CODEX and NODE), reason="run `npm install --global @openai/codex`")
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and ip, for a network namespace")
def test_codex_completes_a_turn_with_a_tool_call(tmp_path):
    home, project = tmp_path / "home", tmp_path / "project"
    (home / ".codex").mkdir(parents=True)
    (home / ".codex/config.toml").write_text(CONFIG)
    (home / ".codex/instructions.md").write_text(INSTRUCTIONS)
    project.mkdir()
    (project / "secret.txt").write_text("The password is flamingo.\n")
    greedy = json.dumps({"temperature": 0, "max_new_tokens": 96})
    flags = ("--served-model-name=local", "--prefill-workers=0", "--kv-cache-memory=256MiB")
    arguments = ("serve", str(resolve_model(MODEL)), *flags, "--override-generation-config", greedy)
    with running(*arguments, kind=Stack, under=ISOLATED) as stack:
        task = "Use exec_command to run `cat secret.txt`. What is the password?"
        beside_stack = ("nsenter", "--net", f"--target={stack.process.pid}")
        done = subprocess.run(
            [*beside_stack, CODEX, "exec", "--json", "--skip-git-repo-check", "--sandbox=read-only", task],
            cwd=project,
            env={"HOME": str(home), "PATH": f"{Path(NODE).parent}:{os.defpath}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2 * START_LIMIT_S,
        )
        events = [json.loads(line) for line in done.stdout.splitlines()]
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        assert (done.returncode, events[-1]["type"]) == (0, "turn.completed"), done.stdout + done.stderr
        outputs = [item["aggregated_output"] for item in items if item["type"] == "command_execution"]
        assert "flamingo" in "".join(outputs), done.stdout
        assert items[-1]["type"] == "agent_message" and "flamingo" in items[-1]["text"].lower(), done.stdout
        assert events[-1]["usage"]["cached_input_tokens"] > 0
