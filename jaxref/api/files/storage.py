"""``Storage``: the user's description of raw files that differ from the model's tensor specs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jaxref.errors import JaxrefError, add_error_context
from jaxref.tensors import Descriptor, Quantization, TensorSpec, is_float, read_raw
from jaxref.tensors.conversion import convert_values
from jaxref.tensors.io import byte_order
from jaxref.tensors.io.descriptors import get_type_fields
from jaxref.tensors.io.raw import get_batch_spec
from jaxref.tensors.layout import expand_layout
from jaxref.tensors.lazy import Array

ALL_TENSORS = ""
"""The key, instead of a tensor's name, of an override for every tensor in a raw file."""


@dataclass(frozen=True)
class Storage:
    """The format of raw files. Unspecified fields come from ``descriptor``, or else the model."""

    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For ``dtype``, ``shape``, ``layout``, ``strides``, ``scale`` and ``zero_point``, the value
    by tensor name."""
    descriptor: Descriptor | None = None
    samples: int | None = None
    shared: Collection[str] = ()
    """The inputs whose files hold one sample, which all samples share."""
    align: int | None = None
    dpdk: bool = False
    """Whether the files are those of ``dpdk-test-mldev``."""
    neon: bool = False
    """Whether DPDK converts with its NEON code, as on an Arm host, instead of its scalar code."""
    hints: list[str] = field(default_factory=list, repr=False, compare=False, kw_only=True)
    """Warnings about how the files were read, to show with a result that is not a pass."""
    read_paths: list[Path] = field(default_factory=list, repr=False, compare=False, kw_only=True)
    """The tensor files that have been read, which the job must not overwrite."""
    _consumed: set[tuple[str, str]] = field(default_factory=set, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.neon and not self.dpdk:
            raise JaxrefError("--neon has no effect without --dpdk")

    @property
    def alignment(self) -> int:
        """The multiple of bytes to which each tensor is padded."""
        self._consumed.add(("align", ALL_TENSORS))
        return self.align or (self.descriptor.align if self.descriptor else 1)

    def get_override(self, option: str, *names: str) -> Any:
        """Return the value of ``option`` for one of ``names``, or else for all tensors, or None."""
        values = self.overrides.get(option, {})
        name = next((name for name in (*names, ALL_TENSORS) if name in values), None)
        if name is None:
            return None
        self._consumed.add((option, name))
        return values[name]

    def reject_unused(self) -> None:
        """Raise if an option applied to no tensor, since it would otherwise be silently ignored."""
        for option, values in self.overrides.items():
            for name in (name for name in values if (option, name) not in self._consumed):
                flag = (
                    f"--{option.replace('_', '-')} {name}=..."
                    if name
                    else f"--{option.replace('_', '-')}"
                )
                condition = " that needs quantizing or dequantizing" * (
                    option in ("scale", "zero_point")
                )
                raise JaxrefError(f"{flag} applies to no tensor in a raw file{condition}")
        for option, value in {
            "align": self.align,
            "spec": self.descriptor,
            "dpdk": self.dpdk or None,
        }.items():
            if value is not None and (option, ALL_TENSORS) not in self._consumed:
                raise JaxrefError(f"--{option} applies to no tensor in a raw file")

    def get_dpdk_quantization(self, logical: TensorSpec) -> Quantization | None:
        """Return the scale of a tensor in DPDK's float32 files, whose type and layout are fixed."""
        self._consumed.add(("dpdk", ALL_TENSORS))
        if is_float(logical.dtype):
            return None
        overrides = {key: self.overrides.get(key, {}) for key in ("scale", "zero_point")}
        return (
            replace(self, overrides=overrides)
            .get_stored_spec(logical, with_quantization=True)
            .quantization
        )

    def get_stored_spec(self, logical: TensorSpec, with_quantization: bool = False) -> TensorSpec:
        """Return the spec under which a file stores ``logical``.

        Scale and zero-point overrides apply if exactly one of the two types is a float, or if
        ``with_quantization`` is set.
        """
        self._consumed.add(("spec", ALL_TENSORS))
        names, spec = (logical.name, *logical.aliases), self._apply_descriptor(logical)
        changes: dict[str, Any] = {}
        with add_error_context(f"tensor {logical.name!r}"):
            if (dtype := self.get_override("dtype", *names)) is not None:
                changes |= get_type_fields(dtype)
        if (shape := self.get_override("shape", *names)) is not None and shape != spec.shape:
            changes |= {"shape": shape, "strides": None}
        tag, strides = self.get_override("layout", *names), self.get_override("strides", *names)
        if tag is not None or strides is not None:
            changes |= {"tag": tag, "strides": strides}
        spec = replace(spec, **changes)
        if not with_quantization and is_float(spec.dtype) == is_float(logical.dtype):
            return spec
        parameters = {key: self.get_override(key, *names) for key in ("scale", "zero_point")}
        provided = {key: value for key, value in parameters.items() if value is not None}
        if not provided:
            return spec
        return replace(
            spec, quantization=replace(spec.quantization or Quantization(1.0), **provided)
        )

    def get_sample_count(self, specs: Sequence[TensorSpec]) -> int | None:
        """Return the number of samples in a file of these tensors."""
        if all({spec.name, *spec.aliases} & set(self.shared) for spec in specs):
            return None
        return self.samples or (self.descriptor.samples if self.descriptor else None)

    def read(self, path: Path, specs: Sequence[TensorSpec]) -> dict[str, Array]:
        """Memory-map a raw file that holds ``specs`` in order, and convert to their dtypes."""
        stored, samples = (
            [self.get_stored_spec(spec) for spec in specs],
            self.get_sample_count(specs),
        )
        arrays = read_raw(path, stored, samples, align=self.alignment)
        swapped = [x for x in arrays if byte_order.is_plausible_only_when_swapped(arrays[x])]
        self.hints.extend(byte_order.format_hint(f"tensor {name!r}") for name in swapped[:1])
        return {
            logical.name: convert_values(
                arrays[logical.name],
                logical.dtype,
                get_batch_spec(spec, samples).quantization,
                where=f"{path}: tensor {logical.name!r}",
            )
            for logical, spec in zip(specs, stored, strict=True)
        }

    def _apply_descriptor(self, logical: TensorSpec) -> TensorSpec:
        entry = self.descriptor.find(logical.name, *logical.aliases) if self.descriptor else None
        if entry is None:
            if self.descriptor is not None and logical.direction is not None:
                raise JaxrefError(f"the descriptor has no tensor {logical.name!r}")
            return logical
        layouts = {expand_layout(x.layout, x.rank) for x in (logical, entry) if x.layout}
        if len(layouts) > 1:
            raise JaxrefError(
                f"tensor {logical.name!r}: its axes are {logical.layout}, but {entry.layout} in the"
                f" descriptor. Keep the model's shape and layout there, with the tag {entry.layout}"
            )
        return replace(
            entry,
            name=logical.name,
            layout=entry.layout or (logical.layout if logical.rank == entry.rank else None),
            quantization=entry.quantization or logical.quantization,
        )
