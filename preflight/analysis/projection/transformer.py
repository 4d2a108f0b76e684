"""Reads a Hugging Face `config.json`, and counts each layer's parameters and activations.

Fields that published configs leave out have defaults. Any other must be there, since the default of
`transformers` would be another model's size.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from preflight.model.base_record import clip
from preflight.model.questions.common import QuestionError

MAX_SIZE = 2**24
MAX_LAYERS = 1024


class Block(NamedTuple):
    """The sizes of a part of a layer. Activations are counted in elements per token."""

    parameters: int = 0  # without the routed experts, which are spread over GPUs differently
    expert_parameters: int = 0
    active_weights: int = 0  # those that each token is multiplied by
    outputs: int = 0  # of its matrix products
    saved: int = 0  # what the backward pass needs, with fused kernels
    unfused: int = 0  # what else it needs without them

    def times(self, count: int) -> "Block":
        """Return the sizes of this many such blocks."""
        return Block(*(count * size for size in self))


def total(*blocks: Block) -> Block:
    """Add up the sizes of blocks."""
    return Block(*map(sum, zip(*blocks, strict=True)))


class Attention(NamedTuple):
    """The shape of a layer's attention."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None = None


@dataclass(frozen=True, eq=False)
class Transformer:
    """A decoder-only transformer."""

    family: str
    hidden: int
    vocabulary: int
    attention: Attention
    layers: tuple[Block, ...]
    final_norm: Block
    is_tied: bool  # the output head uses the embedding's weights
    positions: int = 0  # how many learnt position embeddings it has
    experts: int = 0
    experts_per_token: int = 0

    @property
    def embedding_parameters(self) -> int:
        return (self.vocabulary + self.positions) * self.hidden

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        body = total(*self.layers, self.final_norm)
        head = 0 if self.is_tied else self.head_parameters
        return self.embedding_parameters + body.parameters + body.expert_parameters + head

    def attention_flops(self, seq: int) -> float:
        """Return the FLOPs of one layer's causal attention for an average token, going forward."""
        heads, _, key_size, value_size, window = self.attention
        reach = min(window or seq, seq)
        return 2 * heads * (key_size + value_size) * (reach - reach**2 / (2 * seq))


class _Config:
    """The fields of a `config.json`, with errors that name them."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = fields

    def size(
        self, name: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        """Return a whole number. Without a default, it must be there."""
        if (value := self.fields.get(name)) is None:
            if default is None:
                raise QuestionError(f"config: the field {name} is missing")
            return default
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.invalid(name, f"a whole number from {least} to {most:,}")
        return int(value)

    def flag(self, name: str, default: bool = False) -> bool:
        """Return a field that is true or false."""
        if not isinstance(value := self.fields.get(name), bool | None):
            raise self.invalid(name, "true or false")
        return default if value is None else value

    def head_size(self, width: str, heads: str) -> int:
        """Return one field divided by another."""
        size, rest = divmod(self.size(width), self.size(heads))
        if rest:
            raise self.invalid(width, f"a multiple of {heads}, which is {self.size(heads)}")
        return size

    def invalid(self, name: str, wanted: str) -> QuestionError:
        """Return the error for a field that has the wrong value."""
        found = clip(repr(self.fields[name]), 40)
        return QuestionError(f"config: {name} is {found}, but must be {wanted}")


def read_config(fields: Mapping[str, Any]) -> Transformer:
    """Build the model that a `config.json` describes, or raise a `QuestionError`."""
    if (family := fields.get("model_type")) is None:
        raise QuestionError("config: the field model_type is missing")
    config = _Config(fields)
    if not isinstance(family, str) or family not in FAMILIES:
        raise config.invalid("model_type", f"one of {', '.join(FAMILIES)}")
    return FAMILIES[family](config)


def _linear(inputs: int, outputs: int, bias: bool = False) -> Block:
    weights = inputs * outputs
    return Block(weights + bias * outputs, active_weights=weights, outputs=outputs)


def _layer_norm(width: int) -> Block:
    return Block(parameters=2 * width, saved=2 * width)  # its input and its output


def _rms_norm(width: int, heads: int = 1) -> Block:
    """Return an RMSNorm. Unfused, it also keeps its normalised input, and its input in FP32."""
    return Block(parameters=width, saved=2 * width * heads, unfused=2 * width * heads)


def _attention_kernel(shape: Attention) -> Block:
    """Return flash attention, which keeps its queries, keys, values and output, and no scores."""
    return Block(saved=(shape.heads + shape.kv_heads) * (shape.key_size + shape.value_size))


def _self_attention(hidden: int, shape: Attention, qkv_bias: bool, output_bias: bool) -> Block:
    return total(
        _linear(hidden, (shape.heads + 2 * shape.kv_heads) * shape.key_size, qkv_bias),
        _attention_kernel(shape),
        _linear(shape.heads * shape.value_size, hidden, output_bias),
    )


def _gated_mlp(hidden: int, width: int, bias: bool = False) -> Block:
    """Return a gated MLP. It keeps both projections, their product and, unfused, the activation."""
    activation = Block(saved=3 * width, unfused=width)
    return total(_linear(hidden, 2 * width, bias), activation, _linear(width, hidden, bias))


def _gpt2(config: _Config) -> Transformer:
    hidden, heads = config.size("n_embd"), config.size("n_head")
    head_size, width = config.head_size("n_embd", "n_head"), config.size("n_inner", 4 * hidden)
    if config.flag("add_cross_attention"):
        raise config.invalid("add_cross_attention", "false")
    shape = Attention(heads, heads, head_size, head_size)
    layer = total(
        _layer_norm(hidden).times(2),
        _self_attention(hidden, shape, qkv_bias=True, output_bias=True),
        _linear(hidden, width, bias=True),
        Block(saved=2 * width),  # GELU's input and output
        _linear(width, hidden, bias=True),
    )
    return Transformer(
        family="gpt2",
        hidden=hidden,
        vocabulary=config.size("vocab_size"),
        attention=shape,
        layers=(layer,) * config.size("n_layer", most=MAX_LAYERS),
        final_norm=_layer_norm(hidden),
        is_tied=config.flag("tie_word_embeddings", True),
        positions=config.size("n_positions"),
    )


class _Experts(NamedTuple):
    """A mixture of experts, and which layers have it in place of an MLP."""

    routed: int
    width: int
    shared: Block = Block()
    is_in_layer: Callable[[int], bool] = lambda _: True


def _decoder(
    config: _Config, shape: Attention, attention: Block, experts: _Experts | None = None
) -> Transformer:
    """Build a model of Llama's kind around its attention: RMSNorm, and gated MLPs or experts."""
    hidden, family = config.size("hidden_size"), config.fields["model_type"]
    per_token = config.size("num_experts_per_tok", most=experts.routed) if experts else 0

    def mlp(layer: int) -> Block:
        if not (experts and experts.is_in_layer(layer)):
            bias = family == "llama" and config.flag("mlp_bias")
            return _gated_mlp(hidden, config.size("intermediate_size"), bias)
        # A token is copied to each of its experts, and each result is kept to be weighted.
        expert = total(_gated_mlp(hidden, experts.width), Block(saved=2 * hidden))
        routed = expert.times(per_token)._replace(
            parameters=0, expert_parameters=experts.routed * expert.parameters
        )
        return total(_linear(hidden, experts.routed), routed, experts.shared)

    count, norm = config.size("num_hidden_layers", most=MAX_LAYERS), _rms_norm(hidden)
    return Transformer(
        family=family,
        hidden=hidden,
        vocabulary=config.size("vocab_size"),
        attention=shape,
        layers=tuple(total(norm, attention, norm, mlp(layer)) for layer in range(count)),
        final_norm=norm,
        is_tied=config.flag("tie_word_embeddings"),
        experts=experts.routed if experts else 0,
        experts_per_token=per_token,
    )


def _grouped_heads(config: _Config, head_size: int = 0) -> Attention:
    """Read the shape of grouped-query attention. `head_size` is the family's default, if any."""
    heads = config.size("num_attention_heads")
    # Llama's first configs have no such field, and null means the same in every family.
    is_optional = config.fields["model_type"] == "llama" or "num_key_value_heads" in config.fields
    kv_heads = config.size("num_key_value_heads", heads if is_optional else None, most=heads)
    size = config.size("head_dim", head_size) or config.head_size(
        "hidden_size", "num_attention_heads"
    )
    return Attention(heads, kv_heads, size, size)


def _llama(config: _Config) -> Transformer:
    shape, bias = _grouped_heads(config), config.flag("attention_bias")
    return _decoder(config, shape, _self_attention(config.size("hidden_size"), shape, bias, bias))


def _mistral(config: _Config, experts: _Experts | None = None) -> Transformer:
    shape = _grouped_heads(config)._replace(window=config.size("sliding_window", 0) or None)
    attention = _self_attention(config.size("hidden_size"), shape, False, False)
    return _decoder(config, shape, attention, experts)


def _mixtral(config: _Config) -> Transformer:
    experts = _Experts(config.size("num_local_experts"), config.size("intermediate_size"))
    return _mistral(config, experts)


def _qwen2(config: _Config, experts: _Experts | None = None) -> Transformer:
    shape, bias = _grouped_heads(config), not experts or config.flag("qkv_bias", True)
    attention = _self_attention(config.size("hidden_size"), shape, bias, output_bias=False)
    return _decoder(config, shape, attention, experts)


def _qwen3(config: _Config, experts: _Experts | None = None) -> Transformer:
    shape, bias = _grouped_heads(config, 0 if experts else 128), config.flag("attention_bias")
    # The norms' outputs are rotated into the queries and keys, so they are not kept twice.
    norms = (_rms_norm(shape.key_size, heads) for heads in (shape.heads, shape.kv_heads))
    attention = total(
        _self_attention(config.size("hidden_size"), shape, bias, bias),
        *(norm._replace(saved=norm.saved // 2) for norm in norms),
    )
    return _decoder(config, shape, attention, experts)


def _qwen_experts(config: _Config) -> _Experts:
    step, dense = config.size("decoder_sparse_step", 1), config.fields.get("mlp_only_layers") or []
    if not isinstance(dense, list) or len(dense) > MAX_LAYERS:
        raise config.invalid("mlp_only_layers", "a list of layer numbers")
    # `transformers` 5 saves the count under the first name.
    count = config.size("num_local_experts", 0) or config.size("num_experts")
    return _Experts(
        count,
        config.size("moe_intermediate_size"),
        is_in_layer=lambda layer: layer not in dense and (layer + 1) % step == 0,
    )


def _qwen2_moe(config: _Config) -> Transformer:
    hidden = config.size("hidden_size")
    width = config.size("shared_expert_intermediate_size", least=0)
    shared = total(_gated_mlp(hidden, width), _linear(hidden, 1), Block(saved=hidden))
    return _qwen2(config, _qwen_experts(config)._replace(shared=shared))


def _deepseek_v3(config: _Config) -> Transformer:
    """Build DeepSeek-V3, with multi-head latent attention but no multi-token prediction."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    plain, rotary = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    shape = Attention(heads, heads, plain + rotary, config.size("v_head_dim"))
    kv_rank, bias = config.size("kv_lora_rank"), config.flag("attention_bias")
    queries = _linear(hidden, heads * shape.key_size)
    if config.fields.get("q_lora_rank", 0) is not None:  # null means that queries have full rank
        rank = config.size("q_lora_rank")
        expand = _linear(rank, heads * shape.key_size)
        queries = total(_linear(hidden, rank, bias), _rms_norm(rank), expand)
    attention = total(
        queries,
        _linear(hidden, kv_rank + rotary, bias),
        _rms_norm(kv_rank),
        _linear(kv_rank, heads * (plain + shape.value_size)),
        _attention_kernel(shape),
        _linear(heads * shape.value_size, hidden, bias),
    )
    width = config.size("moe_intermediate_size")
    dense = config.size("first_k_dense_replace", least=0)
    shared = _gated_mlp(hidden, width * config.size("n_shared_experts", least=0))
    experts = _Experts(config.size("n_routed_experts"), width, shared, lambda layer: layer >= dense)
    return _decoder(config, shape, attention, experts)


FAMILIES: dict[str, Callable[[_Config], Transformer]] = {
    "gpt2": _gpt2,
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "qwen2": _qwen2,
    "qwen2_moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3_moe": lambda config: _qwen3(config, _qwen_experts(config)),
    "deepseek_v3": _deepseek_v3,
}
