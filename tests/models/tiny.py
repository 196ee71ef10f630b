"""Every causal language model of transformers, shrunk until it runs in a moment."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.reference import assert_close

CAUSAL_MODELS = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
CLASSES = 101
_MOST_PARAMETERS = 2**24

# Whichever of these a config has.
_SIZES = {
    CLASSES: "vocab_size vocab_size_per_layer_input",
    32: """hidden_size n_embd d_model dim embedding_size word_embed_proj_dim emb_dim n_embed
        intermediate_size ffn_dim ffn_hidden_size n_inner d_inner dff decoder_ffn_dim
        encoder_ffn_dim
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        intermediate_size_mlp expert_ffn_hidden_size lru_width attention_hidden_size embedding_dim
        input_embedding_size output_embedding_size dense_intermediate_size""",
    16: """head_dim v_head_dim kv_lora_rank q_lora_rank kv_channels mamba_d_head d_head dim_head
        qk_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim global_head_dim
        index_head_dim mamba_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size
        hidden_size_per_layer_input chunk_size mamba_chunk_size""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        mamba_num_heads""",
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
        num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads
        encoder_attention_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads
        linear_num_value_heads linear_num_heads num_decoder_layers num_decoder_attention_heads""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()}
_TINY |= {"output_router_logits": True, "is_decoder": True, "use_cache": False}
# Factors that are 1, or off, by default.
_TINY |= {"final_logit_softcapping": 0.7, "logit_scale": 0.6, "logits_scaling": 1.5}
_OWN = {
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "mamba2": {"num_heads": 4},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
}
_FOR_EACH_LAYER = "layer_types", "mlp_layer_types", "layers_block_type", "no_rope_layers"


def _shrunk(config):
    """As keywords."""
    given = config.to_dict()
    keywords = {name: size for name, size in _TINY.items() if name in given}
    keywords |= {n: given[n][:1] + given[n][-1:] for n in _FOR_EACH_LAYER if given.get(n)}
    if "qk_rope_head_dim" in given and "head_dim" in given:
        keywords["head_dim"] = _TINY["qk_rope_head_dim"]
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            keywords[name] = {"model_type": part.model_type} | _shrunk(part)
    return keywords


def tiny(kind="llama", **changes):
    config_type = transformers.CONFIG_MAPPING[kind]
    config = config_type(**_shrunk(config_type()) | _OWN.get(kind, {}) | changes)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it has {size} parameters")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    with torch.no_grad():  # so that logits are not tiny, and biases not 0
        for parameter in (model.get_output_embeddings() or model).parameters():
            parameter.normal_(std=0.3)
    return model


def batch_of(rows=3, steps=12, device="cpu"):
    tokens = torch.randint(3, CLASSES - 1, (rows, steps))
    labels = tokens.masked_fill(torch.rand(rows, steps) < 0.3, -100)
    return {"input_ids": tokens.to(device), "labels": labels.to(device)}


def loss_and_gradients(model, batch, call=None):
    model.zero_grad()
    torch.manual_seed(1)
    loss = (model if call is None else call)(
        **{k: v.clone() if torch.is_tensor(v) else v for k, v in batch.items()}
    )
    loss["loss"].backward()
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return loss["loss"].detach(), found


def tiny_and_stock(kind):
    model, batch = tiny(kind), batch_of()
    loss, gradients = loss_and_gradients(copy.deepcopy(model), batch)
    if not all(each.isfinite().all() for each in (loss, *gradients.values())):
        raise ValueError("its own step is not finite")
    return model, batch, (loss, gradients)


def assert_same_step(actual, expected, tolerance=2e-5):
    """Some gradients are 0 but for rounding, so each is measured against the largest too."""
    assert_close(actual[0].float(), expected[0], tolerance)
    assert actual[1].keys() == expected[1].keys()
    largest = max(each.norm() for each in expected[1].values())
    for name, wanted in expected[1].items():
        error = (actual[1][name] - wanted).norm()
        assert error <= tolerance * (5 * wanted.norm() + largest / 10), name
