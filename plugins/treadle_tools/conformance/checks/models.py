"""Checks of a model."""

import fnmatch
from collections import defaultdict
from unittest import mock

import torch
from torch import Tensor, nn

from treadle.errors import Refused, TreadleError
from treadle.loop.weights import derive_seed
from treadle.nn import Batch, Experts, Network, Root, Staged, padded
from treadle.plan.plan import Plan
from treadle_tools.conformance.bench import Bench
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.checks.objectives import batch_of
from treadle_tools.conformance.report import Doubt, Fault, Skip

LARGEST = 20_000_000
_SMALL = {"layers": 2, "width": 64, "heads": 4}


def passes_preflight(bench: Bench) -> None:
    """A model that is too large is first shrunk by the settings that most models have."""
    if (size := bench.job().plan.parameter_count) > LARGEST / 10:
        given = bench.job().config.identity
        known = bench.job().config.tree["model"]
        small = [f"model.{k}={v}" for k, v in _SMALL.items() if k in known]
        try:
            if not any(key.startswith("model.") for key in given):
                size = bench.job(*small).plan.parameter_count
                bench.job(*small).check()
                bench.overrides += small
        except Exception:  # The guess doesn't suit it.
            size = bench.job().plan.parameter_count
    if size > LARGEST:
        raise Fault(f"{size:,} parameters are too many to try. Give it a Trial with tiny settings.")
    runs.passes_preflight(bench)


def declares_its_structure(bench: Bench) -> None:
    network, rows = bench.plan.network, padded(bench.plan.vocab_size)
    structure, modules = network.structure, dict(network.named_modules(remove_duplicate=False))
    for name in (*structure.blocks, structure.head):
        if name not in modules:
            raise Fault(f"its Structure names '{name}', which is no module.")
    for pattern in (*structure.tp, *structure.fused):
        if not fnmatch.filter(modules, pattern):
            raise Fault(f"its Structure has the pattern '{pattern}', which matches no module.")
    if not isinstance(head := modules[structure.head], nn.Linear) or len(head.weight) != rows:
        raise Fault(f"the head must be an nn.Linear with padded(vocab_size) = {rows} outputs.")
    for name, module in modules.items():
        fused = structure.match(structure.fused, name)
        if not fused:
            continue
        has = module.weight.shape[-2]  # Experts have a stack of matrices.
        if has != (want := sum(fused.sizes) * fused.groups):
            raise Fault(f"'{name}' has {has} rows, but its Fused describes {want}.")


def initializes_every_tensor(bench: Bench) -> None:
    network = bench.plan.network
    for path, module in network.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise Fault(
                    f"'{f'{path}.{name}'.lstrip('.')}' is a plain tensor, so it stays on the meta "
                    "device. Register it as a buffer, and fill it in `initialize`."
                )
    for name, like in network.named_tensors().items():
        if not torch.equal(*(_initial(network, name, like, fill) for fill in (0, 1))):
            raise Fault(
                f"`initialize` leaves '{name}' unset. Values from `__init__` are lost on the meta "
                "device, so it must fill every parameter and buffer."
            )
        if not torch.equal(*(_initial(network, name, like, 0, seed) for seed in (0, 1))):
            raise Fault(f"`initialize` draws '{name}' from a global generator, not the one given.")
    _doubt_lost_values(bench.plan)


def _doubt_lost_values(plan: Plan) -> None:
    """The default `initialize` fills with ones what `__init__` may have meant otherwise."""
    for name, meant in plan.model.build(plan.vocab_size, plan.train.seq_len).named_parameters():
        with mock.patch.object(Network, "initialize") as default:
            _initial(plan.network, name, meant, 0)
        is_one = default.called and (_initial(plan.network, name, meant, 0) == 1).all()
        if is_one and not meant.is_meta and (meant != 1).any():
            raise Doubt(
                f"'{name}' starts at 1, as the values from `__init__` are lost on the meta device. "
                "Fill it in `initialize`."
            )


def keeps_its_ties(bench: Bench) -> None:
    with torch.device("meta"):
        network = bench.plan.model.build(bench.plan.vocab_size, bench.plan.train.seq_len)
    ties = network.structure.ties
    for alias, source in ties.items():
        if source in ties:
            raise Fault(f"'{alias}' is tied to '{source}', which is itself only an alias.")
        if network.get_parameter(alias).shape != network.get_parameter(source).shape:
            raise Fault(f"'{alias}' is tied to '{source}', which has another shape.")
    holders: dict[int, list[str]] = defaultdict(list)
    for path, module in network.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            holders[id(parameter)] += [] if name in ties else [name]
    for first, *others in filter(None, holders.values()):
        if others:
            raise Fault(f"'{others[0]}' is '{first}', but Structure.ties doesn't declare it.")
    if not ties:
        raise Skip("it has none.")


def declares_its_outputs(bench: Bench) -> None:
    network, batch = _filled(bench.plan), batch_of(bench, range(3))
    output = network.train()(batch)
    wanted = tuple(batch.tokens.shape)
    if tuple(output.hidden.shape[:-1]) != wanted:
        raise Fault(f"`hidden` is {tuple(output.hidden.shape)} for tokens of shape {wanted}.")
    width = network.before_head(output.hidden).shape[-1]
    if width != (taken := network.head_layer.in_features):
        raise Fault(
            f"`hidden` is {width} wide, but the head takes {taken}. Return hidden states and not "
            "logits: Treadle applies the head."
        )
    for name, values in {**output.losses, **output.metrics}.items():
        if values.shape != (3,):
            raise Fault(
                f"'{name}' must have one value a sequence, not shape {tuple(values.shape)}."
            )
        if name not in network.structure.metrics:
            raise Fault(f"it reports '{name}', which Structure.metrics doesn't list.")
    for name, values in output.losses.items():
        if not values.requires_grad:
            raise Fault(f"the loss '{name}' has no gradient, so it trains nothing.")


def is_causal(bench: Bench) -> None:
    if not bench.plan.network.structure.causal:
        raise Skip("its Structure says that it isn't.")
    network, batch = _filled(bench.plan), batch_of(bench, range(2))
    length = batch.tokens.shape[1]
    for first in (length - 1, length // 2 + 1, length // 2, 1):
        before, after = _outputs(bench, network, batch, (slice(None), slice(first, None)))
        if _moved(before["hidden"][:, :first], after["hidden"][:, :first]):
            raise Fault(
                f"it sees the future: changing the tokens from position {first} on changed the "
                "hidden states before it."
            )


def keeps_sequences_apart(bench: Bench) -> None:
    before, after = _outputs(
        bench, _filled(bench.plan), batch_of(bench, range(3)), (slice(1, None),)
    )
    for name in before:
        if _moved(before[name][0], after[name][0]):
            raise Fault(
                f"a sequence's '{name}' depends on the others in its micro-batch, so results "
                "would change with train.micro_batch and the number of devices."
            )


def keeps_segments_apart(bench: Bench) -> None:
    batch = batch_of(bench, range(2))
    half = batch.tokens.shape[1] // 2
    second = (torch.arange(batch.tokens.shape[1]) >= half).expand_as(batch.tokens)
    positions = (batch.positions - half * second).clamp(min=0)
    batch = batch.replace(segments=second.int(), positions=positions)
    network = _filled(bench.plan)
    try:
        before, after = _outputs(bench, network, batch, (slice(None), slice(half)))
    except (Refused, NotImplementedError) as error:
        raise Skip(f"it refuses them: {error}") from None
    if _moved(before["hidden"][:, half:], after["hidden"][:, half:]):
        raise Doubt(
            "it ignores `batch.segments`, so an objective can't keep documents apart. See "
            "`treadle.nn.attention_mask`."
        )


def gives_every_parameter_a_gradient(bench: Bench) -> None:
    network = _filled(bench.plan).train()
    root = Root(network, bench.plan.objective, bench.plan.vocab_size)
    missing = {name: p for name, p in network.named_parameters() if p.requires_grad}
    for first in range(0, 64, 8):
        root(batch_of(bench, range(first, first + 8)))[0].backward()
        for name, parameter in list(missing.items()):
            if parameter.grad is not None and not parameter.grad.isfinite().all():
                raise Fault(f"the gradient of '{name}' is not finite.")
            if parameter.grad is not None and parameter.grad.any():
                del missing[name]
        if not missing:
            return
    raise Fault(
        f"no gradient reaches {', '.join(list(missing)[:4])}. Use it, remove it, or set its "
        "`requires_grad` to False."
    )


def runs_in_bf16(bench: Bench) -> None:
    network = _filled(bench.plan).train()
    for parameter in network.parameters():
        parameter.data = parameter.data.bfloat16()
    root = Root(network, bench.plan.objective, bench.plan.vocab_size)
    try:
        loss = root(batch_of(bench, range(2)))[0]
        loss.backward()
    except RuntimeError as error:
        raise Fault(
            f"{error}\nOn a GPU its parameters are bf16, buffers keep their type, and there is no "
            "autocast: cast to the type of the hidden states."
        ) from None
    if not loss.isfinite():
        raise Fault("its loss is not finite.")


def matches_one_process_under_fsdp2(bench: Bench) -> None:
    cause = "Its result depends on how the batch or the weights are divided."
    runs.require_layout(bench, "fsdp2", runs.FSDP2, cause, _without_randomness(bench))


def matches_one_process_under_tp(bench: Bench) -> None:
    if not bench.plan.network.structure.tp:
        raise Skip("it declares no TP plan.")
    cause = "Its TP plan (Structure.tp) doesn't describe what `forward` does."
    _require_declared(bench, "tp", runs.TP, cause)


def matches_one_process_under_cp(bench: Bench) -> None:
    if bench.plan.network.structure.kv_heads is None:
        raise Skip("it doesn't declare Structure.kv_heads.")
    cause = (
        "Structure.kv_heads declares that tokens meet only in treadle.nn.Attention, and that "
        "positions come from `batch.positions`."
    )
    _require_declared(bench, "cp", (*runs.FSDP2, "strategy.cp=2"), cause)


def matches_one_process_under_pp(bench: Bench) -> None:
    if not isinstance(bench.plan.network, Staged):
        raise Skip("its network is no treadle.nn.Staged.")
    cause = (
        "`enter`, `run_blocks` and `leave` may share only the hidden states and the batch, and "
        "`entry` must name the modules that `enter` uses."
    )
    _require_declared(bench, "pp", (*runs.FSDP2, "strategy.pp=2"), cause)


def matches_one_process_under_ep(bench: Bench) -> None:
    if not any(isinstance(module, Experts) for module in bench.plan.network.modules()):
        raise Skip("it has no treadle.nn.Experts.")
    cause = (
        "Its Experts may be left only `len(sizes)` experts, so their weights must be used only "
        "in their own `forward`, and each row's output must depend on that row alone."
    )
    _require_declared(bench, "ep", (*runs.FSDP2, "strategy.ep=2"), cause)


def _require_declared(bench: Bench, name: str, overrides: tuple[str, ...], cause: str) -> None:
    steady = _without_randomness(bench)
    try:
        runs.require_layout(bench, name, overrides, cause, steady)
    except TreadleError as error:
        raise Fault(f"{cause} The run failed:\n{error}") from None


def _initial(network: Network, name: str, like: Tensor, fill: int, seed: int = 0) -> Tensor:
    tensor = torch.full(like.shape, fill, dtype=like.dtype)
    with torch.no_grad(), runs.global_seed(seed):
        network.initialize(name, tensor, torch.Generator().manual_seed(derive_seed(name)))
    return tensor


def _filled(plan: Plan) -> Network:
    """In plain torch. Noise keeps a layer that starts at zero from hiding others."""
    network, noise = plan.build_network(), torch.Generator().manual_seed(0)
    values = {}
    for name, like in network.named_tensors().items():
        value = _initial(plan.network, name, like, 0)
        if isinstance(like, nn.Parameter):
            value += 0.05 * torch.randn(like.shape, generator=noise)
            value = nn.Parameter(value, like.requires_grad)
        values[id(like)] = value
    for module in network.modules():
        for name, held in (*module._parameters.items(), *module._buffers.items()):
            if held is not None:
                setattr(module, name, values[id(held)])
    return network.eval()


@torch.no_grad()
def _outputs(
    bench: Bench, network: Network, batch: Batch, changed: tuple[slice, ...]
) -> list[dict[str, Tensor]]:
    """What the network gives for `batch`, and for the same with some tokens changed."""
    tokens = batch.tokens.clone()
    tokens[changed] = (tokens[changed] + 7) % bench.plan.vocab_size
    outputs = []
    for given in (batch, batch.replace(tokens=tokens)):
        with runs.global_seed(0):
            outputs.append(network(given))
    return [{"hidden": each.hidden, **each.losses, **each.metrics} for each in outputs]


def _moved(before: Tensor, after: Tensor) -> bool:
    return bool((before - after).abs().max() > 2e-5 * before.abs().max())


def _without_randomness(bench: Bench) -> tuple[str, ...]:
    """Overrides that turn dropout off, if it is on: its masks differ between layouts."""
    bench.straight()
    if not _is_random(bench, bench.plan):
        return ()
    if "dropout" in bench.plan.config.tree["model"]:
        plan = bench.job("model.dropout=0").plan.replace(codec=bench.plan.codec)
        if not _is_random(bench, plan):
            return ("model.dropout=0",)
    raise Skip("it draws random numbers, which differ by layout. Add a Trial without dropout.")


@torch.no_grad()
def _is_random(bench: Bench, plan: Plan) -> bool:
    batch, hidden = batch_of(bench, range(2)), []
    for seed in (0, 1):
        network = _filled(plan).train()  # Afresh, as a pass may change its buffers.
        with runs.global_seed(seed):
            hidden.append(network(batch).hidden)
    return _moved(*hidden)


CHECKS = (
    passes_preflight,
    declares_its_structure,
    initializes_every_tensor,
    keeps_its_ties,
    declares_its_outputs,
    is_causal,
    keeps_sequences_apart,
    keeps_segments_apart,
    gives_every_parameter_a_gradient,
    runs_in_bf16,
    runs.trains,
    runs.resumes_exactly,
    matches_one_process_under_fsdp2,
    matches_one_process_under_tp,
    matches_one_process_under_cp,
    matches_one_process_under_pp,
    matches_one_process_under_ep,
)
