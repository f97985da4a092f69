"""What a network's shapes say about any layout. Reading them is slow, so it is done once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from treadle.nn import Attention, Experts, Network
from treadle.plan.plan import Plan


@dataclass(frozen=True)
class Parameters:
    """Some weights of the whole model."""

    trained: int
    """How many of them train."""
    gathered: int
    """Their bytes as the network runs with them."""


@dataclass(frozen=True, kw_only=True)
class Part:
    """Weights by the way in which layouts treat them."""

    divided: Parameters
    """Tensor parallelism divides these."""
    whole: Parameters
    experts: Parameters


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The widths are values for one token in a forward pass, summed over all blocks."""

    value_bytes: int
    width: int
    blocks: Part
    outside: Part
    """The embedding, the head and whatever else is in no block."""
    tied: Part
    """Those of `outside` that both ends of a pipeline hold."""
    gathered_width: int
    """The inputs of column-wise layers."""
    scattered_width: int
    """The outputs of row-wise layers."""
    closing_width: int
    """Those of them that end a block. Nothing needs them, so they aren't recomputed."""
    attention_width: int
    """Attention's inputs and outputs."""
    routed_rows: int
    """How many experts a token visits."""
    block_flops: tuple[float, ...]
    head_flops: float

    @classmethod
    def of(cls, plan: Plan) -> Workload:
        network, structure = plan.network, plan.network.structure
        value_bytes = 4 if plan.precision == "fp32" else 2
        blocks = [network.get_submodule(name) for name in structure.blocks]
        styles = {m: structure.match(structure.tp, name) for name, m in network.named_modules()}
        layers = [m for block in blocks for m in block.modules() if isinstance(m, nn.Linear)]
        rowwise = [layer for layer in layers if styles[layer] == "rowwise"]
        last_modules = {_last_step(block) for block in blocks}
        inside = {parameter for block in blocks for parameter in block.parameters()}
        divided = _divided(network, styles)
        routed = {p for experts in _experts(network) for p in experts.parameters()}

        def part(parameters: set[nn.Parameter]) -> Part:
            return Part(
                divided=_count(parameters & divided, value_bytes),
                whole=_count(parameters - divided - routed, value_bytes),
                experts=_count((parameters & routed) - divided, value_bytes),
            )

        matmuls = [6 * _weights_used(block) for block in blocks]
        head = 6.0 * network.head_layer.weight.numel()
        attention = max(0.0, plan.flops_per_token(plan.train.seq_len) - sum(matmuls) - head)
        return cls(
            value_bytes=value_bytes,
            width=network.head_layer.in_features,
            blocks=part(inside),
            outside=part(set(network.parameters()) - inside),
            tied=part({network.get_parameter(name) for name in structure.ties.values()} - inside),
            gathered_width=sum(m.in_features for m in layers if styles[m] == "colwise"),
            scattered_width=sum(m.out_features for m in rowwise),
            closing_width=sum(m.out_features for m in rowwise if m in last_modules),
            attention_width=sum(map(_attention_width, blocks)),
            routed_rows=sum(experts.active for experts in _experts(network)),
            block_flops=tuple(flops + attention / len(blocks) for flops in matmuls),
            head_flops=head,
        )


def _experts(module: nn.Module) -> list[Experts]:
    return [each for each in module.modules() if isinstance(each, Experts)]


def _last_step(block: nn.Module) -> nn.Module:
    """A dropout that drops nothing is none."""
    return [m for m in block.modules() if not isinstance(m, nn.Dropout) or m.p][-1]


def _weights_used(block: nn.Module) -> float:
    """By one token, which meets only its active experts."""

    def size(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    return size(block) - sum(size(e) * (1 - e.active / e.count) for e in _experts(block))


def _divided(network: Network, styles: Mapping[nn.Module, str | None]) -> set[nn.Parameter]:
    found = {network.get_parameter(name) for name in network.structure.tp_cuts}
    for module, style in {**styles, network.head_layer: "colwise"}.items():
        for name, parameter in module.named_parameters(recurse=False):
            if name == "weight" and style in ("embedding", "colwise", "rowwise"):
                found.add(parameter)
            if name == "bias" and style == "colwise":
                found.add(parameter)
    return found


def _count(parameters: Iterable[nn.Parameter], value_bytes: int) -> Parameters:
    trained = gathered = 0
    for parameter in parameters:
        trained += parameter.numel() if parameter.requires_grad else 0
        is_quantised = not parameter.is_floating_point()
        gathered += parameter.nbytes if is_quantised else parameter.numel() * value_bytes
    return Parameters(trained, gathered)


def _attention_width(block: nn.Module) -> int:
    """The outputs of the linear layers before `Attention`, and the input of the one after it."""
    modules = [m for m in block.modules() if isinstance(m, nn.Linear | Attention)]
    place = next((i for i, module in enumerate(modules) if isinstance(module, Attention)), None)
    if place is None:
        return 0
    before = [m.out_features for m in modules[:place] if isinstance(m, nn.Linear)]
    after = [m.in_features for m in modules[place:] if isinstance(m, nn.Linear)]
    return sum(before) + sum(after[:1])
