"""The update of `adamw`."""

from treadle import Update
from treadle.nn import TorchUpdater


class AdamWUpdater(TorchUpdater):
    """torch's fused AdamW; or, with working copies to refresh, a kernel that does both."""

    def step(self, update: Update) -> None:
        if not self.parameters.keys() <= update.copies.keys():
            super().step(update)
            return
        from treadle_plugins.optimizers import adamw_kernel  # Needs Triton.

        names = {id(shard.local): name for name, shard in self.parameters.items()}
        for group in self.optimizer.param_groups:
            group["lr"] = update.lr
            for weight in group["params"]:
                name, state = names[id(weight)], self.optimizer.state[weight]
                gradient, copy = update.gradients[name], update.copies.pop(name)
                adamw_kernel.step(weight, gradient, copy, state, group, update.divisor, update.skip)
