"""``jaxref vectors``."""

from pathlib import Path
from typing import Annotated

import typer

from jaxref.cli.options import ModelOptions, expand_option_groups
from jaxref.cli.outputs import Force
from jaxref.cli.terminal import print_text


@expand_option_groups
def command(
    file: ModelOptions,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The directory for inputs/ and expected/.")
    ],
    seed: Annotated[int, typer.Option(min=0, help="The seed for the inputs.")] = 0,
    force: Force = False,
) -> None:
    """Generate inputs that expose the catalogued faults, with their expected outputs."""
    from jaxref.api.vectors import list_vector_files, vectors
    from jaxref.tensors.io.outputs import OverwritePolicy

    model = file.load()
    protected = file.list_paths(model)
    names = list_vector_files(model.graph.inputs, model.graph.outputs)
    OverwritePolicy(force, protected).validate_names(out, names)
    test_vectors = vectors(model, seed)
    test_vectors.save(out, force=force, protected=protected)
    print_text(test_vectors)
