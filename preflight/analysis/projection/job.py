"""A training job, and the part of the model that each of its GPUs holds."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from preflight.analysis.projection.transformer import Block, Transformer, total
from preflight.model.questions.common import QuestionError
from preflight.model.questions.projection import Layout, Precision

BF16, FP32 = 2, 4  # bytes


class StateBytes(NamedTuple):
    """The bytes that training keeps for each parameter."""

    weights: int
    gradients: int
    optimizer: int


class Stage(NamedTuple):
    """One pipeline stage, before tensor and expert parallelism divide it."""

    number: int
    layers: int
    expert_layers: int
    body: Block  # all its layers together
    largest: Block  # each size, from the layer where it is largest
    outer_parameters: int  # of the embedding and of the head, if it has them
    has_head: bool
    copies: int = 1  # how many stages are like it


@dataclass(frozen=True)
class Job:
    """A model, trained with Adam in one layout.

    Tensor parallelism is taken to include sequence parallelism, so it divides every activation.
    """

    model: Transformer
    layout: Layout
    seq: int
    global_batch: int
    precision: Precision
    compiled: bool

    @property
    def micro_batches(self) -> int:
        """How many micro-batches each GPU works on in a step."""
        return self.global_batch // (self.layout.dp * self.layout.micro_batch)

    @property
    def tokens(self) -> float:
        """One GPU's share of the tokens of a micro-batch."""
        return self.layout.micro_batch * self.seq / (self.layout.cp * self.layout.tp)

    @property
    def hidden_bytes(self) -> float:
        """One GPU's share of the tensor that passes from layer to layer."""
        return self.tokens * self.model.hidden * BF16

    @property
    def key_value_bytes(self) -> float:
        """One GPU's share of a layer's keys and values."""
        shape = self.model.attention
        return self.tokens * shape.kv_heads * (shape.key_size + shape.value_size) * BF16

    @property
    def state_bytes(self) -> StateBytes:
        """The bytes of a parameter. Mixed precision keeps a copy and Adam's moments in FP32."""
        return StateBytes(BF16, BF16, 2 * BF16 if self.precision == "bf16" else 3 * FP32)

    @property
    def replicas(self) -> int:
        """How many GPUs hold the same weights, experts apart."""
        return self.layout.dp * self.layout.cp

    @property
    def shards_gradients(self) -> bool:
        return self.layout.shard in ("gradients", "full") and self.replicas > 1

    @property
    def exchanges_every_micro_batch(self) -> bool:
        """Whether gradients are sent after each backward pass. A pipeline keeps them whole."""
        return self.shards_gradients and self.layout.pp == 1

    @property
    def stages(self) -> tuple[Stage, ...]:
        return _distinct_stages(self.model, self.layout.pp)

    def parameters(self, stage: Stage) -> tuple[float, float]:
        """Return how many parameters one GPU works with: the others, and the routed experts'."""
        others, tp = stage.body.parameters + stage.outer_parameters, self.layout.tp
        return others / tp, stage.body.expert_parameters / (tp * self.layout.ep)

    def sharded_parameters(self, stage: Stage) -> float:
        """Return one GPU's share of its parameters, when their replicas divide them."""
        others, experts = self.parameters(stage)
        return (others + experts * self.layout.ep) / self.replicas

    def activation_bytes(self, block: Block) -> float:
        """Return what a block's forward pass leaves on one GPU, if nothing is recomputed."""
        return (block.saved + (0 if self.compiled else block.unfused)) * self.tokens * BF16

    def why_impossible(self) -> str | None:
        """Return which numbers do not divide, or None if the job can run in its layout."""
        model, layout = self.model, self.layout
        if layout.ep > 1 and not model.experts:
            return f"ep: {layout.ep} needs experts, and this model has none"
        for field, divisor, number, what in (
            ("tp", layout.tp, model.attention.heads, "attention heads"),
            ("tp", layout.tp, model.attention.kv_heads, "key-value heads"),
            ("cp", layout.cp, self.seq, "tokens of a sequence"),
            ("ep", layout.ep, model.experts, "experts"),
            ("ep", layout.ep, self.replicas, "data- and context-parallel ranks"),
        ):
            if number % divisor:
                return f"{field}: {divisor} does not divide the {number} {what}"
        if self.global_batch % (at_once := layout.dp * layout.micro_batch):
            return (
                f"global_batch: {self.global_batch} is not a multiple of {at_once}, which is "
                f"{layout.dp} data-parallel ranks x a micro-batch of {layout.micro_batch}"
            )
        layers = len(model.layers)
        if layout.pp > layers:
            return f"pp: {layout.pp} stages are more than the {layers} layers"
        if layout.pp * layout.virtual_stages > layers + 2:
            return (
                f"virtual_stages: {layout.virtual_stages} x pp {layout.pp} is more than the "
                f"{layers} layers, the embedding and the head"
            )
        if layout.virtual_stages > 1 and not 1 < layout.pp <= self.micro_batches:
            return (
                f"virtual_stages: {layout.virtual_stages} needs a pp above 1 and as many "
                f"micro-batches, but pp is {layout.pp} and there are {self.micro_batches}"
            )
        return None


def data_parallel_ranks(gpus: int, tp: int, pp: int, cp: int) -> int:
    """Return how many copies of the model these GPUs hold, or raise a `QuestionError`."""
    if gpus % (per_copy := tp * pp * cp):
        raise QuestionError(
            f"gpus: {gpus} is not a multiple of {per_copy}, which is tp {tp} x pp {pp} x cp {cp}"
        )
    return gpus // per_copy


@lru_cache(maxsize=256)
def _distinct_stages(model: Transformer, pp: int) -> tuple[Stage, ...]:
    """Divide the layers into stages. Of stages that are alike, return the first, which is fullest.

    Spare layers go to the middle stages, since the ends also have the embedding and the head.
    """
    each, spare = divmod(len(model.layers), pp)
    with_spare = {*[*range(1, pp - 1), 0][:spare]}
    counts = [each + (number in with_spare) for number in range(pp)]
    alike: dict[object, list[Stage]] = {}
    for number, (start, end) in enumerate(pairwise(accumulate(counts, initial=0))):
        layers, is_first, is_last = model.layers[start:end], number == 0, number == pp - 1
        outer = model.embedding_parameters * is_first + model.final_norm.parameters * is_last
        if is_last and not (model.is_tied and is_first):
            outer += model.head_parameters
        largest = Block(*map(max, zip(*layers, strict=True)))
        sizes = len(layers), sum(layer.expert_parameters > 0 for layer in layers), total(*layers)
        stage = Stage(number, *sizes, largest, outer, is_last)
        alike.setdefault(stage[1:], []).append(stage)
    return tuple(stages[0]._replace(copies=len(stages)) for stages in alike.values())
