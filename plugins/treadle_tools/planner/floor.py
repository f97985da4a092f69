"""A lower bound on a layout's memory. It spares the slow estimate for most that can't fit.

It counts only the blocks on the first rank of a pipeline: their state, their gathered weights and
whole gradients if those stay, and the activations of as many micro-batches as there are ranks.
"""

from treadle.plan.plan import Plan
from treadle_tools.planner.traffic import RECOMPUTE, Step
from treadle_tools.preflight.memory import saved_per_token


class MemoryFloor:
    def __init__(self, plan: Plan) -> None:
        """`plan` must keep the whole model on each device."""
        network, whole = plan.network, plan.memory(1)
        blocks = [network.get_submodule(name) for name in network.structure.blocks]
        self._available = whole.available
        self._value_bytes = 4 if plan.precision == "fp32" else 2
        master = 2 if plan.optimizer.weight_precision == "bf16" else 4
        self._state_bytes = 2 * master + plan.optimizer.state_bytes
        self._trained = [sum(p.numel() for p in b.parameters() if p.requires_grad) for b in blocks]
        self._saved = {how: [saved_per_token(b, plan, how) for b in blocks] for how in RECOMPUTE}

    def may_fit(self, step: Step) -> bool:
        return self.bytes(step) <= self._available

    def bytes(self, step: Step) -> float:
        layout = step.layout
        sizes = layout.stage_blocks or (len(self._trained),)
        trained = saved = 0.0
        for stage in range(0, len(sizes), layout.stages):
            span = slice(sum(sizes[:stage]), sum(sizes[: stage + 1]))
            trained += sum(self._trained[span])
            saved += sum(self._saved[step.recompute][span])
        stored_here = trained / (layout.shards * layout.cp * layout.tp)
        run_here = trained / max(layout.tp, layout.ep)
        state = stored_here * self._state_bytes
        values = saved * layout.stages * step.tokens / (layout.cp * layout.tp)
        if layout.keeps_gathered:
            values += run_here
        if layout.keeps_gradients:  # They stand in for the sharded ones.
            state += 4 * (run_here - stored_here)
        return state + values * self._value_bytes
