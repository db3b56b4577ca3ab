"""`inspect`: a model's architecture, and what in it hla-jax does not support."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import pallas_kernels as pk
from hla_jax import outline
from hla_jax.analysis.drafts import draft_blocks, mtp_text, named_draft, own_mtp
from hla_jax.analysis.subject import MERGED, REFUSED, UNCHECKED, read_subject
from hla_jax.checkpoint.declaration import refuse_lone_draft
from hla_jax.display import Block, Displayable, Table
from hla_jax.engine.speculation.draft import Draft
from hla_jax.memory import format_bytes

_BACKENDS = "reference", "xla", "native", "ascend", "gpu", "tpu"
_ADAPTERS = {
    MERGED: "Its adapter can be merged, and the figures are those of the merged weights.",
    UNCHECKED: "It has an adapter, whose tensors were not checked. The figures are the base model's.",
    REFUSED: "Its adapter cannot be applied. The figures are the base model's.",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Inspection(Displayable):
    family: str | None
    """The model's family, or None if `load` would refuse its config."""
    nearest_family: str
    supported: bool
    """Whether `unsupported` is empty."""
    parameters: int | None
    checkpoint_bytes: int | None
    tensors: int
    tensors_from: str
    schedule: list[dict[str, Any]]
    """The layers. Those of an unsupported model are as the nearest family reads them."""
    operators: dict[str, list[str]]
    """The backends that implement each operator."""
    backends_here: list[str]
    unsupported: list[dict[str, str]]
    """Findings. Each has a `kind` (config, tensor, adapter or draft), `name`, `value` and `reason`."""
    adapter: str | None = None
    """If there is a PEFT adapter: "merged", "refused", or "unchecked" if only its config could be read."""
    quantization: dict[str, int] = dataclasses.field(default_factory=dict)
    """The number of quantised matrices in each stored format."""
    mtp: dict[str, Any] | None = None
    """The model's own MTP layer: its `parameters`, `checkpoint_bytes`, `tensors`, and any `problem`."""
    draft: dict[str, Any] | None = None
    """The draft that was named: its `kind`, `taps`, sizes and cache."""

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _blocks(self) -> Iterator[Block]:
        if self.family is None:
            yield f"Not supported. The nearest family is {self.nearest_family}; what follows is its reading."
        else:
            status = "supported" if self.supported else "known, but this one has something new"
            yield f"{self.family}: {status}."
        if self.parameters and self.checkpoint_bytes:
            counts = f"{self.parameters:,} parameters in {self.tensors:,} tensors"
            size = f"{self.checkpoint_bytes:,} bytes ({format_bytes(self.checkpoint_bytes)})"
            yield f"{counts}, by {self.tensors_from}: {size}."
        if self.mtp:
            yield mtp_text(self.mtp, after_figures=bool(self.parameters))
        if self.quantization:
            rows = [(title, f"{count:,}") for title, count in self.quantization.items()]
            yield Table(("Quantised as", "Matrices"), rows, 1)
        if self.adapter:
            yield _ADAPTERS[self.adapter]
        if self.schedule:
            yield outline.schedule_table(self.schedule)
            operators = [(name, ", ".join(on)) for name, on in self.operators.items()]
            yield Table(("Operator", "Backends"), operators, 2)
            yield f"Of those, this machine can run {', '.join(self.backends_here)}."
        if self.draft:
            yield from draft_blocks(self.draft)
        if self.unsupported:
            findings = [list(each.values()) for each in self.unsupported]
            yield Table(("In", "Name", "Value", "Finding"), findings, 4)


def inspect(
    source: str | os.PathLike[str],
    *,
    quantization: str | None = None,
    draft: str | os.PathLike[str] | Draft | None = None,
) -> Inspection:
    """Describes a model without reading weights.

    source: as for `load`, or the path of a config.json.
    quantization: a recipe, such as "int4" or "modelslim-w4a8", to assume in place of the model's own.
    draft: as for `plan`. It is described too, and its tensors are checked.
    """
    subject = read_subject(source, quantization)
    refuse_lone_draft(subject.config, subject.name)
    family, release, loads, novelties = subject.reading
    described, in_draft = (None, []) if draft is None else named_draft(draft, subject)
    findings = *novelties, *subject.tensor_novelties(), *subject.adapter_novelties, *in_draft
    unsupported = [each._asdict() for each in findings]
    return Inspection(
        family=family if loads else None,
        nearest_family=family,
        supported=not unsupported,
        parameters=subject.parameters,
        checkpoint_bytes=subject.bytes,
        tensors=len(subject.tensors),
        tensors_from=subject.tensors_from,
        schedule=outline.schedule(release.config) if release else [],
        # Every backend implements every operator, as the operator suite checks.
        operators={name: list(_BACKENDS) for name in (outline.operators(release.config) if release else ())},
        backends_here=[name for name in _BACKENDS if not pk.backend_problem(name)],
        unsupported=unsupported,
        adapter=subject.adapter,
        quantization=subject.expected.schemes,
        mtp=own_mtp(subject),
        draft=described,
    )
