"""The arguments that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxref.api.process import use_compilation_cache
from jaxref.errors import JaxrefError

if TYPE_CHECKING:
    from jaxref.api.model import Model


def _make_option(syntax: str, effect: str) -> Any:
    return typer.Option(metavar=syntax, help=f"oneDNN graphs, as in benchdnn: {effect}")


@dataclass(frozen=True)
class ModelOptions:
    """The model file, and the rewrites to apply to it."""

    model: Annotated[Path, typer.Argument(help="A TOSA, oneDNN Graph or ONNX model.")]
    in_shapes: Annotated[str | None, _make_option("ID:SHAPE+...", "reshape inputs.")] = None
    op_attrs: Annotated[str | None, _make_option("ID:NAME:VALUE+...", "set attributes.")] = None
    op_kind: Annotated[str | None, _make_option("ID:KIND+...", "replace operators.")] = None
    dt: Annotated[str | None, _make_option("TYPE", "retype the graph, or ID:TYPE+...")] = None
    mb: Annotated[str | None, _make_option("N", "set the batch extent.")] = None

    attr_fpmath: Annotated[str | None, _make_option("MODE[:BOOL]", "override fpmath_mode.")] = None
    tensor_property: Annotated[str | None, _make_option("ID:PROPERTY+...", "set properties.")] = (
        None
    )
    profile: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Model a device by a file of variants, or v100, a100, ada, h100 or b200.",
        ),
    ] = None
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An option of the model's format; see its manual."),
    ] = None

    def load(self) -> "Model":
        """Read the model."""
        from jaxref.api.model import load

        use_compilation_cache()
        flag_options = {name: value for name, value in vars(self).items() if isinstance(value, str)}
        options = parse_format_options(self.option)
        if repeated := [name for name in flag_options if name in options]:
            raise JaxrefError(f"--option {repeated[0]} duplicates a flag; pass only one of them")
        model = load(self.model, **flag_options | options)
        return model if self.profile is None else model.with_profile(self.profile)

    def list_paths(self, model: "Model") -> list[Path]:
        """Return the files from which ``model`` was loaded."""
        return [*model.file.list_source_paths(), *filter(None, [self.profile])]


def parse_format_options(arguments: list[str] | None) -> dict[str, str]:
    """Parse the ``KEY=VALUE`` arguments of ``--option``."""
    if malformed := [each for each in arguments or () if "=" not in each]:
        raise JaxrefError(f"--option {malformed[0]} must be KEY=VALUE")
    pairs = [each.partition("=")[::2] for each in arguments or ()]
    options = dict(pairs)
    if overridden := [(key, value) for key, value in pairs if options[key] != value]:
        raise JaxrefError(f"--option {'='.join(overridden[0])} has no effect: the key is repeated")
    return options


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expand the fields of a command's dataclass parameters into separate arguments."""
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in declared.items() if is_dataclass(p.annotation)
    }
    parameters = [parameter for name, parameter in declared.items() if name not in groups]
    parameters += [
        p for group in groups.values() for p in inspect.signature(group).parameters.values()
    ]

    def call_command(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(
                **{each.name: arguments.pop(each.name) for each in fields(group)}
            )
        command(**arguments)

    call_command.__doc__ = command.__doc__
    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    call_command.__signature__ = signature  # type: ignore[attr-defined]
    call_command.__annotations__ = {each.name: each.annotation for each in parameters}
    return call_command
