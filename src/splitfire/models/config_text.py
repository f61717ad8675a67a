"""The frozen text of a ModelSpec, which its config digest hashes, and so every key of a stored KV block.

The labels here are a stored format: when a class or a field is renamed, its label stays. A new field is appended to
its record, and only where it differs from its default, so that older models keep their text. Nothing else may change,
unless it corrects a wrong result. `ModelSpec.layout` is left out, since it changes no arithmetic.
"""

from splitfire.kv.spec import Window
from splitfire.models import spec as model


def config_text(spec: model.ModelSpec) -> str:
    return _record(
        "ModelSpec",
        family=spec.family,
        vocab_size=spec.vocab_size,
        hidden=spec.hidden,
        max_positions=spec.max_positions,
        norm_eps=spec.norm_eps,
        tied_head=spec.tied_head,
        rope=spec.rope,
        layers=spec.layers,
        draft_layers=spec.draft_layers,
        column_unit=spec.column_unit,
        embedding_scale=spec.embedding_scale,
        residual_scale=spec.residual_scale,
        logit_scale=spec.logit_scale,
    )


def _record(label: str, /, **fields: object) -> str:
    return f"{label}({', '.join(f'{name}={_text(value)}' for name, value in fields.items())})"


def _text(part: object) -> str:
    match part:
        case None | bool() | int() | float():
            return str(part)
        case str():
            return f"'{part}'"
        case tuple():
            return f"({', '.join(map(_text, part))}{',' if len(part) == 1 else ''})"
        case model.Rope():
            return _record(
                "Rope", width=part.width, theta=part.theta, interleaved=part.interleaved, scaling=part.scaling
            )
        case model.LinearScaling():
            return _record("LinearScaling", factor=part.factor)
        case model.Llama3Scaling():
            return _record(
                "Llama3Scaling",
                factor=part.factor,
                low_freq_factor=part.low_freq_factor,
                high_freq_factor=part.high_freq_factor,
                original_positions=part.original_positions,
            )
        case model.YarnScaling():
            return _record(
                "YarnScaling",
                factor=part.factor,
                beta_fast=part.beta_fast,
                beta_slow=part.beta_slow,
                original_positions=part.original_positions,
                truncate=part.truncate,
                amplitude=part.amplitude,
            )
        case model.LayerSpec():
            return _record("LayerSpec", attention=part.attention, mlp=part.mlp)
        case model.GroupedAttention():
            return _record(
                "GroupedAttention",
                heads=part.heads,
                kv_heads=part.kv_heads,
                head_width=part.head_width,
                bias=part.bias,
                rope=part.rope,
                qk_norm=part.qk_norm,
                window=part.window,
                temperature=part.temperature,
                out_bias=part.out_bias,
                head_norms=part.head_norms,
                scale=part.scale,
            )
        case Window():
            return _record("Window", tokens=part.tokens, chunked=part.chunked)
        case model.QueryTemperature():
            return _record("QueryTemperature", interval=part.interval, scale=part.scale)
        case model.LatentAttention():
            return _record(
                "LatentAttention",
                heads=part.heads,
                query_rank=part.query_rank,
                kv_rank=part.kv_rank,
                plain_width=part.plain_width,
                rope_width=part.rope_width,
                value_width=part.value_width,
                scale=part.scale,
                norm_eps=part.norm_eps,
            )
        case model.DenseMlp():
            return _record("DenseMlp", width=part.width, bias=part.bias)
        case model.ExpertMlp():
            return _record(
                "ExpertMlp", routing=part.routing, width=part.width, shared=part.shared, weighs_input=part.weighs_input
            )
        case model.Routing():
            return _record(
                "Routing",
                experts=part.experts,
                top_k=part.top_k,
                groups=part.groups,
                top_groups=part.top_groups,
                biased=part.biased,
                normalise=part.normalise,
                scale=part.scale,
                softmax=part.softmax,
            )
    raise TypeError(f"{type(part).__name__} has no frozen text")
