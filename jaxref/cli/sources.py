"""The options for tensor sources and for comparison criteria."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxref.cli.terminal import print_text
from jaxref.errors import JaxrefError

if TYPE_CHECKING:
    from jaxref.api.files.storage import Storage
    from jaxref.api.model import Model
    from jaxref.graph import Graph

SOURCE_HELP = (
    "NAME=FILE, a FILE if the tensor is unambiguous, an .npz or .safetensors, or a directory of"
    " NAME.npy or NAME.bin files. Any other file is raw, and may hold several tensors in order."
)


def _parse_integers(text: str) -> tuple[int, ...]:
    """Parse 1,3,8,8 or 1x3x8x8, with or without the brackets that ``info`` prints."""
    return tuple(
        int(part)
        for part in re.split(r"\s*[,xX]\s*|\s+", text.strip("[]() ,"))
        if text.strip("[]() ,")
    )


_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "dtype": (str.strip, "a type"),
    "shape": (_parse_integers, "extents such as 1,3,8,8"),
    "layout": (str.strip, "a layout"),
    "strides": (_parse_integers, "strides such as 192,64,8,1"),
    "scale": (float, "a number"),
    "zero_point": (int, "an integer"),
}


def _create_raw_option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=f"[NAME=]{metavar}", help=f"Raw files: {help}")


@dataclass(frozen=True)
class RawOptions:
    """The format of raw files."""

    dtype: Annotated[list[str] | None, _create_raw_option("TYPE", "the element type.")] = None
    shape: Annotated[list[str] | None, _create_raw_option("1,3,8,8", "the logical shape.")] = None
    layout: Annotated[list[str] | None, _create_raw_option("TAG", "NHWC, nChw16c, acdb, ...")] = (
        None
    )
    strides: Annotated[list[str] | None, _create_raw_option("S,S,...", "strides, in elements.")] = (
        None
    )
    scale: Annotated[list[str] | None, _create_raw_option("S", "real = S * (quantized - Z).")] = (
        None
    )
    zero_point: Annotated[
        list[str] | None, _create_raw_option("Z", "the quantized value of 0.")
    ] = None
    spec: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Raw files: JSON as from info --json.")
    ] = None
    align: Annotated[
        int | None, typer.Option(min=1, help="Raw files: each tensor is padded to a multiple.")
    ] = None
    samples: Annotated[
        int | None, typer.Option(min=1, help="Raw files and random inputs: the batch size.")
    ] = None

    def create_storage(self, **extra_fields: Any) -> "Storage":
        """Return the ``Storage`` that these options specify."""
        from jaxref.api.files.storage import Storage
        from jaxref.tensors import Descriptor

        overrides = {
            option: _parse_per_tensor_values(option, getattr(self, option) or [])
            for option in _PARSERS
        }
        descriptor = None if self.spec is None else Descriptor.read(self.spec)
        return Storage(overrides, descriptor, self.samples, align=self.align, **extra_fields)


def _parse_per_tensor_values(option: str, arguments: list[str]) -> dict[str, Any]:
    (parse, expected), values = _PARSERS[option], {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        flag = f"--{option.replace('_', '-')} {argument}"
        if name in values:
            raise JaxrefError(f"{flag}: it is given twice; name each tensor, as in NAME={text}")
        try:
            values[name] = parse(text)
        except ValueError:
            raise JaxrefError(f"{flag}: expected {expected}") from None
    return values


@dataclass(frozen=True)
class SourceOptions(RawOptions):
    """Where the inputs come from, and how tensor files are read."""

    shared: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Raw files: all samples share this input."),
    ] = None
    dpdk: Annotated[
        bool, typer.Option("--dpdk", help="Raw files are those of dpdk-test-mldev.")
    ] = False
    neon: Annotated[
        bool,
        typer.Option(
            "--neon", help="With --dpdk: use the NEON quantizer of Arm hosts, not the scalar one."
        ),
    ] = False
    input: Annotated[list[str] | None, typer.Option(metavar="SRC", help=SOURCE_HELP)] = None
    seed: Annotated[
        int | None, typer.Option(min=0, help="The seed for random inputs. Default: 0.")
    ] = None

    @cached_property
    def storage(self) -> "Storage":
        """The description of the raw files, which records the options that were consumed."""
        return self.create_storage(shared=self.shared or (), dpdk=self.dpdk, neon=self.neon)

    def read_inputs(
        self, model: "Model", names: Mapping[str, str] | None = None
    ) -> dict[str, Any] | None:
        """Return the inputs from ``--input`` or those stored with the model, else None."""
        from jaxref.api.files.sources import read_sources

        input_names = model.file.input_names
        inputs: dict[str, Any] | None
        if self.input:
            inputs = read_sources(
                model, self.input, input_names, "input", self.storage, names=names
            )
        else:
            inputs = model.file.read_stored_inputs()
        if self.seed is not None and (inputs is not None or not input_names):
            cause = "--input gives the inputs" if self.input else "the model needs no random inputs"
            raise JaxrefError(f"--seed {self.seed} has no effect: {cause}")
        return inputs

    def generate_inputs(self, model: "Model") -> dict[str, Any]:
        """Return the random inputs that ``--seed`` and ``--samples`` select."""
        return model.seeded_inputs(self.seed or 0, self.samples)

    def print_hints(self, printed: str = "") -> None:
        """Print the hints about the files that have been read, except those in ``printed``."""
        for hint in dict.fromkeys(self.storage.hints):
            if hint not in printed:
                print_text(f"{hint}.")

    def list_paths(self) -> list[Path]:
        """Return the files that have been read through these options."""
        return [*self.storage.read_paths, *filter(None, [self.spec])]

    def read_actual(
        self,
        model: "Model",
        graph: "Graph",
        sources: list[str],
        expected: list[str],
        names: Mapping[str, str] | None = None,
    ) -> dict[str, Any]:
        """Return the device's tensors. An unnamed file holds the ``expected`` ones."""
        from jaxref.api.files.sources import read_sources

        return read_sources(
            model, sources, expected, "actual", self.storage, graph=graph, names=names
        )


@dataclass(frozen=True)
class CriterionOptions:
    """A criterion that replaces the default."""

    exact: Annotated[bool, typer.Option("--exact", help="Values must be equal.")] = False
    ulp: Annotated[
        float | None, typer.Option(metavar="N", help="Allow N ULP of the actual tensor's type.")
    ] = None
    rtol: Annotated[float | None, typer.Option(help="Relative tolerance.")] = None
    atol: Annotated[float | None, typer.Option(help="Absolute tolerance.")] = None
    tolerance: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="As in DPDK; 0 means equal bits.")
    ] = None
