"""Knowledge distillation (Hinton et al., 2015)."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from treadle import Codec, Example, Finding, Model, PathOrName, Refused, RunFolder, Sample
from treadle_plugins.models import GPT, HF, Gemma, Llama
from treadle_plugins.models.huggingface.ported import PORTS
from treadle_plugins.models.huggingface.source import KEY, Source
from treadle_plugins.objectives.causal import Causal

if TYPE_CHECKING:
    from torch import Tensor

    from treadle import Plan
    from treadle.nn import Batch, Head

_KEY = "objective.teacher"


@dataclass(kw_only=True)
class Distill(Causal):
    """Learns a teacher's distribution over the next token, on text or on the replies of chats.

    The loss is the Kullback-Leibler divergence from the teacher. It also logs that as `divergence`,
    and the ordinary loss as `cross_entropy`.
    """

    teacher: PathOrName = ""
    """A name on the Hugging Face hub, a folder, or a run that has been exported. It must have the
    same vocabulary as this run."""
    revision: str | None = None
    """The teacher's branch, tag or commit on the hub."""
    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    """Both models' logits are divided by it. Above 1, unlikely tokens count for more."""
    hard_share: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the loss that is the ordinary one, on the data's own tokens."""

    def check(self, plan: Plan) -> Iterator[Finding]:
        with _as_teacher():
            teacher = plan.frozen_plans["teacher"]
            structure = teacher.network.structure
            if not structure.causal:
                raise Refused("it is an encoder, and doesn't predict the next token.")
            if (most := structure.max_positions) is not None and plan.train.seq_len > most:
                message = f"{plan.train.seq_len} is longer than the teacher's {most} positions."
                yield Finding("error", "train.seq_len", message, f"train.seq_len={most}")
            if codec := plan.known_codec:
                yield from self._vocabulary_findings(codec)
            # Its layout, such as tensor parallelism's, must be possible too.
            for finding in (*plan.strategy.check(teacher), *teacher.model.check(teacher)):
                if finding.level == "error":
                    yield Finding("error", _KEY, f"for the teacher, {finding.message}")

    def _vocabulary_findings(self, codec: Codec) -> Iterator[Finding]:
        """Without its tokenizer, the teacher is refused later if its size doesn't fit."""
        if (own := self._source.codec) is None:
            return
        theirs, ours = list(own.vocabulary() or ()), list(codec.vocabulary() or ())
        if theirs == ours:
            return
        difference = f"it has {own.size:,} tokens, and this run {codec.size:,}"
        if len(theirs) == len(ours):
            index = next(index for index, token in enumerate(ours) if token != theirs[index])
            difference = f"its id {index} is {theirs[index]!r}, and this run's {ours[index]!r}"
        message = f"it has another vocabulary: {difference}. Choose a teacher with the same one."
        fix = f"tokenizer=hf {shlex.quote(f'tokenizer.path={self._source.name}')}"
        yield Finding("error", _KEY, message, fix)

    @cached_property
    def _source(self) -> Source:
        if not self.teacher:
            raise Refused(f"is needed. Add {_KEY}=FOLDER_OR_HUB_NAME")
        if not RunFolder(Path(self.teacher)).exists():
            return Source(self.teacher, self.revision)
        if not (export := Path(self.teacher, "export")).is_dir():
            command = shlex.join(["treadle", "export", self.teacher, str(export)])
            raise Refused(f"the run {self.teacher} has no export. Make one with: {command}")
        return Source(str(export), None)

    @cached_property
    def _model(self) -> Model:
        with _as_teacher():
            port = PORTS.get(str(self._source.config.get("model_type")), "hf")
        family = {"llama": Llama, "gemma": Gemma, "gpt": GPT}.get(port, HF)
        model: Model = family(pretrained=self._source.name, revision=self.revision)
        return model

    def example(
        self, sample: Sample, seq_len: int, codec: Codec, rng: np.random.Generator
    ) -> Example:
        """Bits per byte have no meaning for a divergence."""
        return replace(super().example(sample, seq_len, codec, rng), bytes=0)

    def metric_names(self) -> Collection[str]:
        return ("divergence", "cross_entropy")

    def frozen_models(self) -> Mapping[str, Model | None]:
        return {"teacher": self._model}

    def read_frozen(
        self, name: str, head: Head, hidden: Tensor, batch: Batch
    ) -> tuple[Head, Tensor]:
        """Hidden states are far smaller than the logits that the head makes of them."""
        return head, hidden[batch.weights != 0]

    def terms(self, head: Head, hidden: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        import torch

        from treadle_plugins.objectives.divergence import divergence

        counts = batch.weights != 0
        hidden, weights = hidden[counts], batch.weights[counts]
        teacher, taught = batch.frozen["teacher"]
        soft = divergence(head, hidden, teacher, taught, weights, self.temperature)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.hard_share > 0):
            hard = head.cross_entropy(hidden, batch.targets[counts], weights)
        loss = (1 - self.hard_share) * soft + self.hard_share * hard
        return loss, {"divergence": soft, "cross_entropy": hard}


@contextlib.contextmanager
def _as_teacher() -> Iterator[None]:
    """The teacher is a model, whose refusals would otherwise blame the student's settings."""
    try:
        yield
    except Refused as error:
        message = str(error).removeprefix(f"{KEY}: ").removeprefix(f"{_KEY}: ")
        raise Refused(f"{_KEY}: {message}") from None
