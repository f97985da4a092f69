"""What models, objectives, optimizers and strategies are written with. This imports torch."""

from treadle.nn.attention import Attention, AttentionMask, KVCache, attention_mask
from treadle.nn.batch import Batch
from treadle.nn.experts import Balancer, Experts
from treadle.nn.fusion import FusesSwiGLU, Fusion
from treadle.nn.loss import Head, VocabularySplit, accumulate_product
from treadle.nn.meta import on_meta
from treadle.nn.network import Fused, Network, Output, Structure, padded
from treadle.nn.root import Root
from treadle.nn.shard import Shard
from treadle.nn.staged import Staged
from treadle.nn.torch_updater import TorchUpdater

__all__ = [
    "Attention", "AttentionMask", "Balancer", "Batch", "Experts", "Fused", "FusesSwiGLU", "Fusion",
    "Head", "KVCache", "Network", "Output", "Root", "Shard", "Staged", "Structure", "TorchUpdater",
    "VocabularySplit", "accumulate_product", "attention_mask", "on_meta", "padded",
]  # fmt: skip
