"""Builds what `--speculate` asks for."""

from splitfire.config import SPECULATE_OFF, Device, WorkerConfig
from splitfire.engine.policy import Policy
from splitfire.engine.spec_decode.costs import CPU_WEIGHTS_ROWS, GPU_WEIGHTS_ROWS, StepCosts
from splitfire.engine.spec_decode.draft_model import DraftModel
from splitfire.engine.spec_decode.ngram import NgramProposer
from splitfire.engine.spec_decode.speculator import Proposer, Speculator
from splitfire.worker.loaded import LoadedModel


def load_speculator(config: WorkerConfig, policy: Policy, runner: LoadedModel) -> Speculator | None:
    if config.speculate == SPECULATE_OFF:
        return None
    proposer = _load_draft_model(runner) if config.draft_model else NgramProposer()
    costs = StepCosts(GPU_WEIGHTS_ROWS if config.device is Device.CUDA else CPU_WEIGHTS_ROWS)
    return Speculator(proposer, costs, min(config.max_outputs, policy.step_tokens))


def _load_draft_model(runner: LoadedModel) -> Proposer:
    """Until their steps have been timed, the two models are compared by the weights that this rank reads for each."""
    own_bytes = runner.rank_statuses()[0].weight_bytes
    draft = runner.load_draft()
    draft_bytes = runner.rank_statuses()[0].weight_bytes - own_bytes
    return DraftModel(draft, runner.vocab_size, draft_bytes / own_bytes / runner.stages)
