"""The request and the answer of `preflight project`: will a model fit, and train how fast?"""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError
from pydantic_core import from_json

from preflight.model.base_record import Label, Record, clip
from preflight.model.questions.common import Basis, HostList, QuestionError
from preflight.model.questions.forecast import (
    CheckpointSeconds,
    Reliability,
    SetHealth,
    format_precise_duration,
)
from preflight.model.units import format_count, format_number

MAX_GPUS = 2**20
MAX_CONFIG_BYTES = 2**20
LAYOUT_FIELDS = {"tp", "pp", "cp", "ep", "virtual_stages", "shard", "recompute"}
RUN_FIELDS = {*LAYOUT_FIELDS, "seq", "micro_batch", "global_batch", "precision", "compiled"}
_MEASURED = re.compile(r"([0-9][0-9,]{0,14}(?:\.[0-9]{1,20})?)@([0-9]{1,9})((?:,[^,]+)*)")

Count = Annotated[int, Field(strict=True, ge=1, le=MAX_GPUS)]
Shard = Literal["none", "optimizer", "gradients", "full"]
Recompute = Literal["none", "selective", "full"]
Precision = Literal["mixed", "bf16", "fp8"]
InputSource = Literal["measured", "assumed"]


class ProjectionQuestion(Record):
    """A request for the memory and the speed of a training job.

    If it has none of `tp`, `pp`, `cp`, `ep`, `virtual_stages`, `shard` and `recompute`, layouts are
    searched. Otherwise the rest of them are 1 or `none`.
    """

    config: dict[str, Any] = Field(description="The model's Hugging Face `config.json`.")
    nodes: HostList | None = Field(None, description="Use these nodes' measurements.")
    gpu: Label | None = Field(None, description="Or use this GPU's data sheet, as in `MI300X`.")
    gpus: Count | None = Field(None, description="How many of that GPU.")
    seq: int = Field(strict=True, ge=1, le=2**24, description="Tokens in a sequence.")
    global_batch: Count = Field(description="Sequences in a step, over all GPUs.")
    micro_batch: Count | None = Field(None, description="Sequences in a forward pass.")
    tp: Count | None = None
    pp: Count | None = None
    cp: Count | None = None
    ep: Count | None = None
    virtual_stages: Count | None = None
    shard: Shard | None = None
    recompute: Recompute | None = None
    precision: Precision = "mixed"
    compiled: bool = Field(False, description="Whether the job uses fused kernels.")
    network_gbps: float | None = Field(
        None, ge=0.001, le=1e5, description="The speed between nodes, for each GPU."
    )
    measured: Label | None = Field(
        None,
        description="A real run's tokens per second per GPU, its GPUs, and any other field in "
        "which it differed: `3500@64`, or `3500@64,seq=4096`.",
    )
    checkpoint_seconds: CheckpointSeconds = 300


class Layout(Record):
    """How a job is spread over its GPUs, and what it shards and recomputes."""

    dp: int
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = Field(1, description="It spreads the experts over some of the `dp` x `cp` ranks.")
    virtual_stages: int = 1
    micro_batch: int = 1
    shard: Shard = "none"
    recompute: Recompute = "none"

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def flags(self) -> str:
        """The options of `preflight project` that give this layout."""
        values = self.model_dump(exclude={"dp"})
        shown = {
            name: value for name, value in values.items() if value != 1 or name == "micro_batch"
        }
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in shown.items())


class Memory(Record):
    """The memory of one GPU of the fullest pipeline stage, in GiB."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float
    buffers: float = Field(description="Gathered weights, and tensors on their way to other GPUs.")
    overhead: float = Field(description="The runtime's, and what the allocator keeps cached.")
    total: float


class TimePart(Record):
    """One kind of work in a step."""

    name: str
    seconds: float = Field(description="What it adds to the step.")
    hidden_seconds: float = Field(0, description="What more it takes, at once with other work.")


class Candidate(Record):
    """A layout, with its memory and speed."""

    gpus: int
    layout: Layout
    memory_gib: float
    tokens_per_gpu_second: float


class Input(Record):
    """One figure that the projection rests on."""

    name: str
    value: float
    unit: str
    source: InputSource
    detail: str


class SlowestNode(Record):
    """The node that holds the job back most."""

    node: str
    gain_pct: float = Field(description="How much faster each GPU would be without that node.")


class Projection(SetHealth):
    """The memory and the speed to expect of a training job."""

    family: str
    parameters: int
    gpu: str
    gpus: int
    layout: Layout = Field(
        description="The one asked for; or else the fastest that fits; or else the smallest."
    )
    fits: bool = Field(description="Also true if it fits only with a fused cross-entropy loss.")
    capacity_gib: float
    memory_gib: Memory = Field(description="With PyTorch's own cross-entropy loss.")
    fused_loss_gib: float = Field(description="The total with a fused cross-entropy loss.")
    step_seconds: float
    tokens_per_gpu_second: float
    mfu_pct: float | None = Field(description="Of the BF16 peak, in any precision. Null on CPUs.")
    time: list[TimePart] = Field(description="The parts of `step_seconds`.")
    layouts: list[Candidate] = Field(
        description="The fastest that fit, if no layout was asked for or that one is tight."
    )
    least: Candidate | None = Field(description="If no layout fits, the fewest GPUs that would.")
    inputs: list[Input]
    cautions: list[str]
    slowest: SlowestNode | None = None
    reliability: Reliability | None = Field(None, description="Only for `nodes`, with history.")
    basis: Basis | None = Field(None, description="Null for a data sheet.")

    @property
    def rank_runs_on(self) -> str:
        """What one rank runs on, in a word. Without GPUs, each node is one rank."""
        return "node" if self.mfu_pct is None else "GPU"

    @property
    def suggestions(self) -> list[Candidate]:
        """The layouts that fit on these GPUs, or else the one that fits on the fewest."""
        return [self.least] if self.least else self.layouts


def parse_config(text: str) -> dict[str, Any]:
    """Parse the text of a `config.json`, or raise a `QuestionError`."""
    try:
        fields = from_json(text.removeprefix("\N{BYTE ORDER MARK}"))
    except ValueError as error:
        raise QuestionError(f"config: not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise QuestionError("config: not a JSON object")
    return fields


def measured_run(question: ProjectionQuestion) -> tuple[float, ProjectionQuestion]:
    """Return the measured run's speed, and the question that describes that run.

    Unless it says otherwise, it had this question's settings, and the same batch for each GPU.
    """
    found = _MEASURED.fullmatch("".join((question.measured or "").split()))
    if not found or not (speed := float(found[1].replace(",", ""))):
        raise QuestionError("write tokens per second per GPU, then GPUs, like 3500@64")
    pairs = (pair.partition("=") for pair in found[3].split(",")[1:])
    changes = {name.replace("-", "_"): value or "true" for name, _, value in pairs}
    if unknown := changes.keys() - RUN_FIELDS:
        raise QuestionError(
            f"{clip(min(unknown), 40)} is not one of {', '.join(sorted(RUN_FIELDS))}"
        )
    gpus = int(found[2])
    batch = max(question.global_batch * gpus // (question.gpus or gpus), 1)
    try:
        fields = dict(question) | {"gpus": gpus, "global_batch": batch} | changes
        return speed, ProjectionQuestion.model_validate(fields, strict=False)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise QuestionError(f"{error['loc'][0]}: {error['msg']}") from None


# The sentences below are shared by the command and the page.


def fit_heading(answer: Projection) -> str:
    """Say whether the job fits, and in how much memory."""
    total, capacity = answer.memory_gib.total, answer.capacity_gib
    of_capacity = f"of {capacity:,.0f} GiB on each {answer.rank_runs_on}"
    used = f"{total:,.1f} {of_capacity}"
    if answer.fits and total > capacity:
        fused = f"{answer.fused_loss_gib:,.1f} {of_capacity}"
        return f"It fits only with a fused cross-entropy loss: {fused}, or {total:,.1f} without one"
    return f"It fits: {used}" if answer.fits else f"It does not fit: {used}"


def speed_heading(answer: Projection) -> str:
    """Give the job's speed."""
    mfu = "" if answer.mfu_pct is None else f", {answer.mfu_pct:.1f}% MFU"
    speed = f"{answer.tokens_per_gpu_second:,.0f} tokens/s on each {answer.rank_runs_on}"
    return f"{speed}{mfu}, {format_precise_duration(answer.step_seconds)} a step"


def job_detail(answer: Projection) -> str:
    """Describe the model and its GPUs."""
    model = f"{answer.family}, {answer.parameters:,} parameters"
    ranks = format_count(answer.layout.dp, "data-parallel rank")
    return f"{model}, on {answer.gpus:,} x {answer.gpu} in {ranks}"


def remedy_heading(answer: Projection) -> str:
    """Say what would fit, as the heading of `layouts` or `least`."""
    if answer.layouts:
        return "The fastest layouts that fit"
    if answer.least:
        return f"No layout fits. It takes {answer.least.gpus:,} GPUs to fit with room to spare"
    return "" if answer.fits else "No layout fits, even on more GPUs"


def hidden_detail(part: TimePart) -> str:
    """Say how much of some communication is hidden behind other work, if any is."""
    whole = part.seconds + part.hidden_seconds
    share = part.hidden_seconds / whole
    return f"{share:.0%} of {format_precise_duration(whole)}" if share else ""


def input_value(figure: Input) -> str:
    """Give an input's value, with its unit."""
    return f"{format_number(figure.value, 3)} {figure.unit}"


def slowest_detail(slowest: SlowestNode) -> str:
    """Say what leaving out the slowest node would gain."""
    node, gain = slowest.node, slowest.gain_pct
    return f"{node} sets the pace. Without it, the others would be {gain:.1f}% faster"
