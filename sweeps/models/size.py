"""A model's sizes, from which the memory and the time of its work are estimated. Needs no weights."""

from dataclasses import dataclass
from functools import cache

from sweeps.models.architecture import attention_options, has_llama_layers, layout_of, read_config, skeleton
from sweeps.models.model import Model
from sweeps.primitives.cards import Card, Span

_LOGITS_AT_ONCE = {"gpu": 2**27, "cpu": 2**24}
_RUNTIME_BYTES = {"gpu": 2**30, "cpu": 600 * 2**20}
_ROWS_OF_A_THIN_BATCH = 64
"""What an engine's batch is taken to shrink to, as most of its replies end."""


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """Counts of a model's weights and activations. Widths are those of one token in one layer."""

    parameters: int
    layer_parameters: int
    """The parameters of one decoder layer, on average."""
    layers: int
    width: int
    query_width: int
    key_width: int
    heads: int
    inner_width: int
    """The width inside the MLP. With experts, the sum over those that a token goes to."""
    active_experts: int
    normed_width: int
    """The summed widths of the inputs of a layer's norms."""
    has_eager_attention: bool
    """Whether attention keeps a weight for each pair of tokens, as it must for soft caps and sinks."""
    has_dropout: bool
    has_fused_layers: bool
    is_quantized: bool
    """Whether the checkpoint is stored quantized, and so may take less memory than these counts say."""
    vocabulary: int
    value_bytes: int
    """The bytes of one weight or activation."""

    @property
    def weight_bytes(self) -> int:
        return self.parameters * self.value_bytes

    @property
    def active_parameters(self) -> int:
        """The weights that one token is multiplied by."""
        of_layer = self.width * (2 * self.query_width + 2 * self.key_width + 3 * self.inner_width)
        return self.layers * min(of_layer, self.layer_parameters) + self.width * self.vocabulary

    def forward_seconds(self, card: Card) -> Span:
        """The time of one token's forward pass in a large batch."""
        return card.compute_seconds(2 * self.active_parameters, self.value_bytes)

    def decoding_seconds(self, card: Card, rows: int, context_tokens: int, host_s: float) -> Span:
        """The time of one new token, in batches of up to `rows`. The host spends `host_s` on each of their steps.

        A step reads all weights once, and each row's cache, which is half full on average.
        """
        step_s = card.read_seconds(self.weight_bytes)
        cache_s = card.read_seconds(self.cache_bytes(context_tokens // 2))
        shared_s = Span(max(step_s, host_s) / rows, (step_s + host_s) / min(rows, _ROWS_OF_A_THIN_BATCH))
        return shared_s.plus(self.forward_seconds(card)).plus(Span(cache_s / 2, cache_s))

    def cache_bytes(self, tokens: int) -> int:
        """The memory of the KV cache for this many tokens."""
        return tokens * self.layers * 2 * self.key_width * self.value_bytes

    def working_bytes(self, tokens: int) -> int:
        """The memory of the values that one layer makes and drops again, for this many tokens."""
        return tokens * (3 * self.inner_width + 4 * self.width) * self.value_bytes

    def logit_bytes(self, tokens: int, *, on_gpu: bool) -> int:
        """The memory of one chunk of logits, in float32 and in the model's precision, for this many trained tokens."""
        bytes_per_logit = 4 if self.value_bytes == 4 else 4 + self.value_bytes
        return min(tokens, chunk_tokens(self.vocabulary, on_gpu=on_gpu)) * self.vocabulary * bytes_per_logit

    @staticmethod
    def runtime_bytes(*, on_gpu: bool) -> int:
        """What a process holds before it loads a model: a CUDA context, or on a CPU the imported libraries."""
        return _RUNTIME_BYTES["gpu" if on_gpu else "cpu"]


def chunk_tokens(vocabulary: int, *, on_gpu: bool) -> int:
    """The most tokens whose logits are computed at once."""
    return max(_LOGITS_AT_ONCE["gpu" if on_gpu else "cpu"] // vocabulary, 1)


@cache
def size_of(model: Model) -> ModelSize:
    """The sizes of the network that `load_network` gives."""
    network = skeleton(model)
    layout = layout_of(model)
    whole_config = read_config(model)
    config = whole_config.get_text_config()
    layers = config.num_hidden_layers
    width = config.hidden_size

    heads = getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    head_width = getattr(config, "head_dim", None) or width // heads
    query_width = heads * head_width
    key_width = key_heads * head_width

    inner_width = getattr(config, "intermediate_size", None) or 4 * width
    active_experts = getattr(config, "num_experts_per_tok", 1) if layout.experts else 0
    if active_experts:
        inner_width = active_experts * getattr(config, "moe_intermediate_size", inner_width)
        inner_width += getattr(config, "shared_expert_intermediate_size", 0)

    decoder = network.get_submodule(layout.loaded.decoder)
    norm_widths = {"q_norm": query_width, "k_norm": key_width}
    normed_width = 0
    for name, module in decoder.named_modules():
        if type(module).__name__.endswith("Norm"):
            normed_width += norm_widths.get(name.rpartition(".")[2], width)
    decoder_parameters = sum(weight.numel() for weight in decoder.parameters())
    embedding_parameters = network.get_input_embeddings().weight.numel()
    dropouts = [value for name, value in vars(config).items() if "drop" in name and isinstance(value, float)]

    return ModelSize(
        parameters=sum(weight.numel() for weight in network.parameters()),
        layer_parameters=(decoder_parameters - embedding_parameters) // layers,
        layers=layers,
        width=width,
        query_width=query_width,
        key_width=key_width,
        heads=heads,
        inner_width=inner_width if isinstance(inner_width, int) else max(inner_width),
        active_experts=active_experts,
        normed_width=normed_width // layers,
        has_eager_attention=bool(attention_options(config)) or not network._supports_sdpa,
        has_dropout=any(dropouts),
        has_fused_layers=has_llama_layers(whole_config),
        is_quantized=bool(getattr(whole_config, "quantization_config", None)),
        vocabulary=layout.vocabulary_size,
        value_bytes=2 if model.precision == "bfloat16" else 4,
    )
