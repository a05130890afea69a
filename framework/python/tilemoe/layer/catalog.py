"""The families that load, by model_type. Each means what transformers takes it to mean."""

from collections.abc import Callable
from typing import Any

from tilemoe.layer.family import Family, Key, Layout, Names, projections

# From the names of transformers to those of `fused_experts`.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_ONLY_SILU = {"hidden_act": ("silu", "swish")}
_NAMES = Names()

Rule = Callable[[Any], Any]  # Of a ModelConfig.


def _shared(*counts: str, width: str = "moe_intermediate_size") -> Rule:
    return lambda model: model.setting(int, width) * model.setting(int, *counts, null=0)


def _if_grouped(name: str) -> Rule:
    methods = Key("topk_method", meanings={"greedy": False, "group_limited_greedy": True})
    return lambda model: model.setting(int, name) if model.value(methods) else 1


def _limits_by_layer(routed: tuple[str, ...], shared: tuple[str, ...]) -> dict[str, Any]:
    """A limit of 0 is none."""

    def limit(names: tuple[str, ...]) -> Rule:
        return lambda model: model.of_layer(float, *names) or None

    def activation(names: tuple[str, ...]) -> Rule:
        return lambda model: "swiglu_limit_after" if limit(names)(model) else "silu"

    return {
        "activation": activation(routed),
        "limit": limit(routed),
        "shared_activation": activation(shared),
        "shared_limit": limit(shared),
    }


def _is_hashed(model: Any) -> bool:
    kind = model.of_layer(str, "mlp_layer_types")
    return bool(kind == "hash_moe" if kind else model.index < model.setting(int, "num_hash_layers"))


def _cohere_scale(model: Any) -> float:
    scales = Key("shared_expert_combination_strategy", meanings={"sum": 1.0, "average": 0.5})
    return float(model.value(scales)) if model.setting(int, "num_shared_experts") else 1.0


def _if_situ(cap: Key) -> Rule:
    return lambda m: m.value(cap, float) if m.setting(str, "hidden_act") == "situ" else None


def _latent_norm(model: Any) -> float | None:
    normed = model.setting(bool, "latent_moe_use_norm", null=False)
    return float(model.setting(float, "rms_norm_eps")) if normed else None


def _sizes(hidden: int, layers: int, topk: int | None, **own: Any) -> dict[str, Any]:
    return {"hidden_size": hidden, "num_hidden_layers": layers, "num_experts_per_tok": topk} | own


_RENORMALIZE = Key("norm_topk_prob", null=False)
_SCALE = Key("routed_scaling_factor")
_SHARED_WIDTH = Key("shared_expert_intermediate_size")
_UNGROUPED: dict[str, Any] = {"groups": 1, "topk_groups": 1}
_CLAMPED: dict[str, Any] = {
    "activation": "clamped_swiglu",
    "alpha": Key("swiglu_alpha"),
    "limit": Key("swiglu_limit"),
}

# Softmax routers. Granite's softmax over the chosen experts is Mixtral's, renormalised.
_MIXTRAL = Family(
    {
        "hidden": Key("hidden_size"),
        "intermediate": Key("intermediate_size"),
        "num_experts": Key("num_experts", "num_local_experts"),
        "topk": Key("num_experts_per_tok"),
        "activation": Key("hidden_act", meanings=ACTIVATIONS),
        "renormalize": True,
    }
)
_GRANITE = _MIXTRAL.but(num_experts=Key("num_local_experts"))
_OLMOE = _MIXTRAL.but(num_experts=Key("num_local_experts", "num_experts"), renormalize=_RENORMALIZE)
_QWEN3 = _OLMOE.but(intermediate=Key("moe_intermediate_size"))
_PLAIN_SHARED = _QWEN3.but(num_experts=Key("num_experts"), shared_intermediate=_SHARED_WIDTH)
_QWEN2 = _PLAIN_SHARED.but(shared_gate=lambda model: model.value(_SHARED_WIDTH, int) > 0)
_QWEN3_NEXT = _QWEN2.but(defaults={"norm_topk_prob": True})
_GPT_OSS = _MIXTRAL.but(
    **_CLAMPED,
    expert_bias=True,
    router_bias=True,
    defaults={"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
)
_GEMMA4 = _QWEN3.but(
    num_experts=Key("num_experts"),
    topk=Key("top_k_experts"),
    activation=Key("hidden_activation", meanings=ACTIVATIONS),
    renormalize=True,
    router_norm=Key("rms_norm_eps"),
    expert_scale=True,
    defaults={"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6},
    names=Names(blocks=("",), router=("router.proj.weight",)),
)

# As in transformers, norm_topk_prob means nothing to DeepSeek-V2.
_DEEPSEEK = _QWEN3.but(
    num_experts=Key("num_local_experts", "n_routed_experts"),
    groups=Key("n_group"),
    topk_groups=Key("topk_group"),
    routed_scale=_SCALE,
    shared_intermediate=_shared("n_shared_experts"),
)
_V2 = _DEEPSEEK.but(
    num_experts=Key("num_experts", "n_routed_experts"),
    groups=_if_grouped("n_group"),
    topk_groups=_if_grouped("topk_group"),
    renormalize=False,
    fixed={"scoring_func": ("softmax",)},
)
_MISTRAL4 = _DEEPSEEK.but(group_best=2)

# Sigmoid routers that choose with a bias.
V3 = _DEEPSEEK.but(
    scoring="sigmoid",
    correction_bias=True,
    fixed={"topk_method": ("noaux_tc",), "scoring_func": ("sigmoid",)},
)
_V3_ALIASED = V3.but(num_experts=Key("num_experts", "num_local_experts", "n_routed_experts"))
_V3_UNSHARED = V3.but(shared_intermediate=0)
_V3_LIMITED = V3.but(activation="swiglu_limit", limit=Key("swiglu_limit"), fixed=_ONLY_SILU)
_ONE_GROUP = {"n_group": 1, "topk_group": 1, "norm_topk_prob": True}
_SARVAM = _V3_ALIASED.but(shared_intermediate=_shared("num_shared_experts", "n_shared_experts"))
_EXAONE = V3.but(num_experts=Key("num_experts"), shared_intermediate=_shared("num_shared_experts"))
_KIMI_LINEAR = V3.but(
    num_experts=Key("num_experts", "num_local_experts"),
    topk=Key("num_experts_per_token", "num_experts_per_tok"),
    groups=Key("num_expert_group", "n_group"),
    renormalize=Key("moe_renormalize", "norm_topk_prob", null=False),
    shared_intermediate=_shared("num_shared_experts", "n_shared_experts"),
)
_KIMI_K3 = _KIMI_LINEAR.but(
    activation=Key("hidden_act", meanings=ACTIVATIONS | {"situ": "swiglu_softcap"}),
    gate_cap=_if_situ(Key("activation_situ_beta")),
    up_cap=_if_situ(Key("activation_situ_linear_beta", null=0.0)),
    latent=Key("routed_expert_hidden_size", null=0),
    latent_norm=_latent_norm,
    defaults={
        "activation_situ_linear_beta": 0.0,
        "routed_expert_hidden_size": 0,
        "latent_moe_use_norm": False,
    },
    fixed={"moe_router_activation_func": ("sigmoid",)},
)
_HY_V4 = _V3_LIMITED.but(
    shared_activation="silu",
    names=_NAMES.also(shared=projections("shared_experts", "linear_gate up_proj down_proj")),
)
_MINIMAX_M2 = _MIXTRAL.but(scoring="sigmoid", correction_bias=True)
_SIGMOID = _PLAIN_SHARED.but(scoring="sigmoid", correction_bias=True, renormalize=True)
_KOLIBRI = _SIGMOID.but(
    num_experts=Key("num_local_experts", "num_experts"),
    renormalize=_RENORMALIZE,
    bias_on_logits=True,
    names=_NAMES.also(correction_bias="/moe.router.expert_bias"),
)
_INKLING2 = _V3_UNSHARED.but(
    **_UNGROUPED,
    intermediate=Key("intermediate_size", "moe_intermediate_size"),
    activation="swiglu_softcap",
    gate_cap=Key("mlp_gate_softcap"),
    up_cap=Key("mlp_up_softcap"),
    renormalize=True,
    routed_scale=Key("routed_scaling_factor", "route_scale"),
    names=_NAMES.also(
        correction_bias="gate.bias",
        experts=Layout("experts.w13_weight", "experts.w2_weight", interleaved=True),
    ),
)

FAMILIES: dict[str, Family] = {
    "afmoe": _EXAONE.but(**_UNGROUPED, renormalize=True, routed_scale=Key("route_scale")),
    "aria_text": _MIXTRAL.but(
        num_experts=Key("moe_num_experts"),
        topk=Key("moe_topk"),
        shared_intermediate=_shared("moe_num_shared_experts", width="intermediate_size"),
        defaults={"moe_num_shared_experts": 2},
        fixed=_ONLY_SILU,
        names=_NAMES.also(experts=Layout("experts.fc1.weight", "experts.fc2.weight")),
    ),
    "axk2": V3.but(groups=Key("n_group", null=1), topk_groups=Key("topk_group", null=1)),
    "bailing_hybrid": _KIMI_LINEAR.but(
        **_limits_by_layer(
            ("swiglu_limits", "expert_swiglu_limit_list"),
            ("swiglu_limits_shared", "share_expert_swiglu_limit_list"),
        ),
        fixed=_ONLY_SILU,
    ),
    "beam": _V3_UNSHARED.but(num_experts=Key("num_experts")),
    "cohere2_moe": _MIXTRAL.but(
        num_experts=Key("num_experts"),
        scoring=Key("expert_selection_fn", meanings=_SCORINGS),
        renormalize=lambda model: model.setting(str, "expert_selection_fn") == "softmax"
        or model.value(_RENORMALIZE, bool),
        shared_intermediate=_shared("num_shared_experts", width="intermediate_size"),
        routed_scale=_cohere_scale,
        shared_scale=_cohere_scale,
    ),
    "deepseek_ocr2_text": _V2,
    "deepseek_v2": _V2.but(
        defaults=_sizes(
            4096, 32, None, n_routed_experts=64, moe_intermediate_size=1407, n_shared_experts=2,
            topk_method="greedy", routed_scaling_factor=1.0,
        )
    ),
    "deepseek_v3": V3.but(
        defaults=_sizes(
            7168, 61, 8, n_routed_experts=256, moe_intermediate_size=2048, n_shared_experts=1,
            n_group=8, topk_group=4, routed_scaling_factor=2.5, norm_topk_prob=True,
        )
    ),
    "deepseek_v32": _V3_ALIASED,
    "deepseek_v4": _V3_LIMITED.but(
        **_UNGROUPED,
        scoring=Key("scoring_func", meanings=_SCORINGS),
        renormalize=True,
        correction_bias=lambda model: not _is_hashed(model),
        vocabulary=lambda model: model.setting(int, "vocab_size") if _is_hashed(model) else 0,
        shared_intermediate=Key("moe_intermediate_size"),
        defaults={"num_hash_layers": 3, "scoring_func": "sqrtsoftplus", "swiglu_limit": 10.0},
        fixed={"scoring_func": ("sqrtsoftplus", "sigmoid")},
        names=_NAMES.also(blocks="ffn", correction_bias="gate.bias"),
    ),
    "diffusion_gemma_text": _GEMMA4,
    "dots1": V3.but(defaults={"n_group": 1, "topk_group": 1}),
    "dots3_note_text": V3.but(
        shared_intermediate=lambda model: model.setting(int, "n_shared_experts")
        * model.setting(
            int, "moe_shared_expert_intermediate_size", "shared_experts_intermediate_size"
        )
    ),
    "ernie4_5_moe": _QWEN3.but(
        num_experts=Key("num_experts", "moe_num_experts"),
        topk=Key("num_experts_per_tok", "moe_k"),
        renormalize=True,
        correction_bias=True,
        shared_intermediate=_shared("moe_num_shared_experts"),
        fixed={"moe_norm_min": (1e-12,)},
        names=Names(
            correction_bias=(
                "moe_statics.e_score_correction_bias",
                "gate.moe_statics.e_score_correction_bias",
            )
        ),
    ),
    "exaone_moe": _EXAONE,
    "flex_olmo": _OLMOE,
    "flint": _PLAIN_SHARED.but(scoring="sigmoid"),
    "gemma4_text": _GEMMA4,
    "glm4_moe": V3.but(defaults=_ONE_GROUP),
    "glm4_moe_lite": V3.but(defaults=_ONE_GROUP),
    "glm4v_moe_text": V3.but(defaults=_ONE_GROUP),
    "glm5_next_text": _V3_LIMITED.but(defaults=_ONE_GROUP | {"swiglu_limit": 10.0}),
    "glm_moe_dsa": _V3_ALIASED.but(defaults=_ONE_GROUP),
    "gpt_oss": _GPT_OSS.but(
        defaults=_GPT_OSS.defaults,
        names=Names(
            experts=(Layout("experts.gate_up_proj", "experts.down_proj", interleaved=True),)
        ),
    ),
    "granitemoe": _GRANITE.but(
        defaults=_sizes(4096, 32, 2, num_local_experts=8, intermediate_size=11008)
    ),
    "granitemoe_swa": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "granitemoeshared": _GRANITE,
    "hunyuan_v1_moe": _MIXTRAL.but(
        num_experts=Key("num_local_experts", "num_experts"),
        topk=lambda model: model.of_layer(int, "num_experts_per_tok", "moe_topk"),
        shared_intermediate=Key("intermediate_size"),
        names=Names(router=("gate.wg.weight",)),
    ),
    "hy_v3": _SIGMOID.but(
        num_experts=Key("num_local_experts", "num_experts"),
        routed_scale=Key("router_scaling_factor"),
        shared_intermediate=_shared("num_shared_experts"),
    ),
    "hy_v4": _HY_V4,
    "hy_v4_vl_text": _HY_V4,
    "inkling2_loop_text": _INKLING2,
    "inkling2_text": _INKLING2,
    "jamba": _OLMOE.but(renormalize=False),
    "kimi_k3_text": _KIMI_K3,
    "kimi_linear": _KIMI_K3,  # K3's text_config has this model_type.
    "kolibri1": _KOLIBRI,
    "kolibri1_1": _KOLIBRI,
    "laguna": _SIGMOID.but(
        routed_scale=Key("moe_routed_scaling_factor"),
        logit_cap=Key("moe_router_logit_softcapping"),
        defaults={"moe_routed_scaling_factor": 1.0, "moe_router_logit_softcapping": 0.0},
        fixed={"moe_apply_router_weight_on_input": (False,)},
        names=_NAMES.also(correction_bias="experts.e_score_correction_bias"),
    ),
    "lara_mini": _PLAIN_SHARED,
    "lfm2_moe": _SIGMOID.but(
        activation="silu",
        correction_bias=Key("use_expert_bias"),
        renormalize=_RENORMALIZE,
        routed_scale=_SCALE,
        shared_intermediate=0,
    ),
    "llama4_text": _GRANITE.but(
        scoring="sigmoid",
        renormalize=False,
        weight_on_input=True,
        shared_intermediate=Key("intermediate_size"),
    ),
    "longcat_flash": _QWEN3.but(
        intermediate=Key("moe_intermediate_size", "expert_ffn_hidden_size"),
        num_experts=Key("num_local_experts", "n_routed_experts"),
        topk=Key("num_experts_per_tok", "moe_topk"),
        identity_experts=Key("zero_expert_num", null=0),
        renormalize=False,
        correction_bias=True,
        routed_scale=_SCALE,
        names=Names(
            router=("router.classifier.weight",),
            correction_bias=("router.e_score_correction_bias",),
        ),
    ),
    "mellum": _QWEN3,
    "mimo_v2_flash": _V3_UNSHARED.but(routed_scale=Key("routed_scaling_factor", null=1.0)),
    "minicpm5_moe": V3,
    "minimax": _MIXTRAL,
    "minimax_m2": _MINIMAX_M2,
    "minimax_m3_vl_text": _MINIMAX_M2.but(
        **_CLAMPED,
        routed_scale=_SCALE,
        shared_intermediate=Key("shared_intermediate_size"),
        defaults=_GPT_OSS.defaults,
    ),
    "mistral4": _MISTRAL4,
    "mistral_large4_text": _MISTRAL4.but(
        num_experts=Key("num_experts", "num_local_experts", "n_routed_experts"),
        renormalize=True,
        names=Names(blocks=("mlp", "")),
    ),
    "mixtral": _MIXTRAL.but(
        defaults=_sizes(4096, 32, 2, num_local_experts=8, intermediate_size=14336)
    ),
    "nemotron_h": V3.but(
        activation=Key("mlp_hidden_act", meanings=ACTIVATIONS),
        gated=False,
        latent=Key("moe_latent_size", null=0),
        shared_intermediate=Key("moe_shared_expert_intermediate_size"),
        defaults=_ONE_GROUP | {"mlp_hidden_act": "relu2", "moe_latent_size": 0},
        names=Names(
            blocks=("mixer",),
            experts=(
                projections("experts.{}", "up_proj down_proj"),
                Layout("experts.up_proj", "experts.down_proj"),
            ),
            shared=(projections("shared_experts", "up_proj down_proj"),),
        ),
    ),
    "olmoe": _OLMOE.but(
        defaults=_sizes(2048, 16, 8, num_experts=64, intermediate_size=2048, norm_topk_prob=False)
    ),
    "openai_privacy_filter": _GPT_OSS,
    "param2moe": _SARVAM,
    "qwen2_moe": _QWEN2.but(
        defaults=_sizes(
            2048, 24, 4, num_experts=60, moe_intermediate_size=1408, norm_topk_prob=False,
            shared_expert_intermediate_size=5632,
        )
    ),
    "qwen3_5_moe_text": _QWEN2.but(renormalize=True),
    "qwen3_moe": _QWEN3.but(
        defaults=_sizes(
            2048, 24, 8, num_experts=128, moe_intermediate_size=768, norm_topk_prob=False
        )
    ),
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_omni_moe_talker_text": _QWEN2.but(num_experts=Key("num_local_experts", "num_experts")),
    "qwen3_omni_moe_text": _QWEN3.but(num_experts=Key("num_experts")),
    "qwen3_vl_moe_text": _QWEN3.but(renormalize=True),
    "qwen4_exp_text": _QWEN3_NEXT,
    "qwen4_moe_text": _QWEN3_NEXT,
    "sarvam_mla": _SARVAM,
    "sarvam_moe": _SARVAM,
    "solar_open": V3.but(defaults=_ONE_GROUP),
    "step3p5": _SIGMOID.but(
        **_limits_by_layer(("swiglu_limits",), ("swiglu_limits_shared",)),
        num_experts=Key("moe_num_experts", "n_routed_experts"),
        topk=Key("moe_top_k", "num_experts_per_tok"),
        routed_scale=Key("moe_router_scaling_factor"),
        shared_intermediate=Key("share_expert_dims", "share_expert_dim"),
        names=_NAMES.also(
            blocks="moe",
            correction_bias="router_bias",
            experts=Layout("gate_proj.weight", "up_proj.weight", "down_proj.weight"),
            shared=projections("/share_expert"),
        ),
    ),
    "unlimited_ocr_text": _V2,
}  # fmt: skip
FAMILIES["kimi_k2"] = FAMILIES["deepseek_v3"]
