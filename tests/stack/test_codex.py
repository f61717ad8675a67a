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
# Rounding on another CPU may turn the model's call into text, so there is more than one way to ask.
TASKS = ("Run the command: ls", 'Call exec_command with cmd "ls".', "Run the shell command ls")


def run_codex(stack, home, project, task):
    """Runs one turn in the stack's network, with no variables but HOME and PATH, and returns Codex's events."""
    beside_stack = ("nsenter", "--net", f"--target={stack.process.pid}")
    done = subprocess.run(
        [*beside_stack, CODEX, "exec", "--json", "--skip-git-repo-check", "--sandbox=read-only", task],
        cwd=project,
        env={"HOME": str(home), "PATH": f"{Path(NODE).parent}:{os.defpath}"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=START_LIMIT_S,
    )
    print(done.stdout, done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.full
@pytest.mark.skipif(not (CODEX and NODE), reason="run `npm install --global @openai/codex`")
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and ip, for a network namespace")
def test_codex_completes_a_turn_with_a_tool_call(tmp_path):
    home, project = tmp_path / "home", tmp_path / "project"
    (home / ".codex").mkdir(parents=True)
    (home / ".codex/config.toml").write_text(CONFIG)
    (home / ".codex/instructions.md").write_text(INSTRUCTIONS)
    project.mkdir()
    (project / "flamingo.txt").touch()
    greedy = ("--override-generation-config", json.dumps({"temperature": 0, "max_new_tokens": 200}))
    flags = ("--served-model-name=local", "--prefill-workers=0", "--kv-cache-memory=256MiB", "--weights=dense", *greedy)
    with running("serve", str(resolve_model(MODEL)), *flags, kind=Stack, under=ISOLATED) as stack:
        for task in TASKS:
            events = run_codex(stack, home, project, task)
            items = [event["item"] for event in events if event["type"] == "item.completed"]
            if outputs := [item["aggregated_output"] for item in items if item["type"] == "command_execution"]:
                break
        assert "flamingo.txt" in "".join(outputs)
        assert items[-1]["type"] == "agent_message" and "flamingo" in items[-1]["text"]
        assert events[-1]["type"] == "turn.completed" and events[-1]["usage"]["cached_input_tokens"] > 0
