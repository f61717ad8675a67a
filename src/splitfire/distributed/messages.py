"""Between the ranks' messages and the engine's values."""

from collections.abc import Sequence

import numpy as np

from splitfire.engine.plan import StepPlan
from splitfire.kernels.sampling import Draw, Drawn, LogitEdits
from splitfire.kv.client.pages import Block
from splitfire.v1.ranks_pb2 import RankCopy, RankDraw, RankResult, RankStep


def write_plan(plan: StepPlan) -> RankStep:
    return RankStep(**vars(plan))


def add_draws(step: RankStep, draws: Sequence[Draw]) -> None:
    for draw in draws:
        message = step.draws.add(
            temperature=draw.temperature,
            top_k=draw.top_k,
            top_p=draw.top_p,
            min_p=draw.min_p,
            uniform=draw.uniform,
            top_logprobs=draw.top_logprobs,
            scored_token=draw.scored_token,
        )
        if draw.allowed is not None:
            message.allowed = draw.allowed.tobytes()
        if edits := draw.edits:
            message.edit_token_ids = edits.token_ids.tobytes()
            message.edit_penalties = edits.penalties.tobytes()
            message.edit_shifts = edits.shifts.tobytes()


def read_step(step: RankStep) -> tuple[StepPlan, list[Draw]]:
    plan = StepPlan(**{name: getattr(step, name)[:] for name in StepPlan.__dataclass_fields__})
    return plan, [_read_draw(draw) for draw in step.draws]


def write_result(drawn: Sequence[Drawn]) -> RankResult:
    result = RankResult()
    for each in drawn:
        result.drawn.add(
            token_id=each.token_id,
            logprob=each.logprob,
            top_token_ids=each.top_token_ids,
            top_logprobs=each.top_logprobs,
        )
    return result


def read_result(result: RankResult) -> list[Drawn]:
    return [
        Drawn(each.token_id, each.logprob, tuple(each.top_token_ids), tuple(each.top_logprobs)) for each in result.drawn
    ]


def write_copy(copy_id: int, writes: bool, blocks: list[Block]) -> RankCopy:
    copy = RankCopy(id=copy_id, writes=writes)
    for block in blocks:
        copy.blocks.add(key=block.key, page=block.page, tokens=block.tokens, group=block.group, stripe=block.stripe)
    return copy


def read_blocks(copy: RankCopy) -> list[Block]:
    return [Block(block.key, block.page, block.tokens, block.group, stripe=block.stripe) for block in copy.blocks]


def _read_draw(draw: RankDraw) -> Draw:
    edits = None
    if draw.edit_token_ids:
        edits = LogitEdits(
            np.frombuffer(draw.edit_token_ids, np.int32),
            np.frombuffer(draw.edit_penalties, np.float32),
            np.frombuffer(draw.edit_shifts, np.float32),
        )
    top_logprobs = draw.top_logprobs if draw.HasField("top_logprobs") else None
    allowed = np.frombuffer(draw.allowed, np.uint32) if draw.allowed else None
    scored = draw.scored_token if draw.HasField("scored_token") else None
    filters = (draw.top_k, draw.top_p, draw.min_p)
    return Draw(draw.temperature, *filters, draw.uniform, top_logprobs, edits, allowed, scored)
