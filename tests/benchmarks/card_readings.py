"""Reads a GPU's clock and power in the background. At its power limit, a card lowers its clock."""

import statistics
import sys
import threading


def require_gpu():
    import torch

    if not torch.cuda.device_count():
        sys.exit("This benchmark needs an NVIDIA GPU, and torch sees none.")


class CardReadings:
    def __init__(self):
        self.readings, self.stopped = [], threading.Event()
        self.thread = threading.Thread(target=self.read, daemon=True)
        self.thread.start()

    def read(self):
        import torch  # These two functions need nvidia-ml-py.

        while not self.stopped.wait(0.02):
            self.readings.append((torch.cuda.clock_rate(0), torch.cuda.power_draw(0) / 1000))

    def stop(self):
        self.stopped.set()
        self.thread.join()

    def means(self):
        if not self.readings:
            return "not read"
        clock, watts = map(statistics.mean, zip(*self.readings, strict=True))
        return f"{clock:.0f} MHz, {watts:.0f} W"
