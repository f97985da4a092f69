"""Lets many runs start together, and then has each wait until it has the card to itself."""

import fcntl
import os

from treadle_plugins.strategies import FSDP2, Single


def wait_for_turn():
    """The turn lasts until the process ends."""
    if lock := os.environ.get("GPU_LOCK"):
        fcntl.flock(os.open(lock, os.O_RDONLY | os.O_CREAT), fcntl.LOCK_EX)


class InTurn:
    def build(self, root, plan, fabric):
        wait_for_turn()
        return super().build(root, plan, fabric)


class SingleInTurn(InTurn, Single):
    pass


class FSDP2InTurn(InTurn, FSDP2):
    pass
