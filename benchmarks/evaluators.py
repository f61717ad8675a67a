"""Runs `lm-eval` and `guidellm`, unmodified, and compares lm-eval's perplexity with that of its own `hf` back end.

They are installed in a scratch environment that sees this one's packages, so that no second torch is fetched.
"""

import argparse
import json
import os
import subprocess
import sysconfig
import tempfile
import venv
from importlib.metadata import version
from pathlib import Path

from measure import print_table

from splitfire.loading.source import resolve_model
from support.completions import STORY
from support.stack import MODEL, serve

TOOLS = ("lm-eval[api]==0.4.13", "accelerate", "guidellm==0.8.1")
GUIDELLM_REQUESTS = 4


def install(folder):
    if not (folder / "bin" / "guidellm").exists():
        venv.create(folder, with_pip=True)
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([folder / "bin" / "pip", "install", "-q", *TOOLS, f"torch=={version('torch')}"], check=True)


def run(tool, work, *arguments):
    """Offline. Our PYTHONPATH is no business of theirs."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(work / "datasets")}
    done = subprocess.run([tool, *arguments], cwd=work, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def write_task(work):
    (work / "story.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in STORY.split(" So ")))
    task = {
        "task": "story",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(work / "story.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "word_perplexity"}],
    }
    (work / "story.yaml").write_text(json.dumps(task))


def perplexity(tools, work, back_end, settings):
    flags = ("--model", back_end, "--model_args", settings, "--tasks", "story", "--include_path", work)
    run(tools / "lm_eval", work, *flags, "--device", "cpu", "--batch_size", "2", "--output_path", work / back_end)
    (report,) = (work / back_end).rglob("results*.json")
    return json.loads(report.read_text())["results"]["story"]["word_perplexity,none"]


def guidellm_successes(tools, work, stack, route):
    run(
        tools / "guidellm",
        work,
        "run",
        f"--backend=kind=openai_http,target={stack.url},request_format={route}",
        "--profile=kind=concurrent,streams=2",
        f"--constraint=kind=max_requests,count={GUIDELLM_REQUESTS}",
        "--data=kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        f"--output=kind=json,path={work / 'guidellm.json'}",
    )
    (benchmark,) = json.loads((work / "guidellm.json").read_text())["benchmarks"]
    return benchmark["metrics"]["request_totals"]["successful"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="where the tools are, or are to be installed")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    install(options.environment)
    tools, folder = options.environment.absolute() / "bin", resolve_model(options.model)
    with tempfile.TemporaryDirectory() as name:
        write_task(work := Path(name))
        with serve(model=folder) as stack:
            ours = perplexity(tools, work, "local-completions", f"model={folder},base_url={stack.url}/v1/completions")
            routes = ("/v1/completions", "/v1/chat/completions")
            successes = {route: guidellm_successes(tools, work, stack, route) for route in routes}
        theirs = perplexity(tools, work, "hf", f"pretrained={folder},dtype=float32")
    rows = [["lm-eval's word perplexity", f"{ours:.3f}, and {theirs:.3f} with `hf`: {ours / theirs - 1:+.3%}"]]
    rows += [[f"guidellm on {route}", f"{count} of {GUIDELLM_REQUESTS} succeed"] for route, count in successes.items()]
    print_table(["Measure", "Result"], rows)


if __name__ == "__main__":
    main()
