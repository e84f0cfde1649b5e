"""``jaxref demo``."""

from pathlib import Path
from typing import Annotated

import typer

from jaxref.cli.outputs import Force, reserve_stdout, validate_outputs
from jaxref.cli.terminal import print_text

_COMMAND = "jaxref check data/digits_int8.tosa --input data/digits_int8.input.npy"
_DEVICES = (
    ("Arm's reference model", "digits_int8.output.npy"),
    ("a faulty device, with its intermediate tensors", "digits_int8.faulty.npz"),
)


def command(
    html: Annotated[Path, typer.Option(metavar="FILE", help="The HTML report's path.")] = Path(
        "jaxref-demo.html"
    ),
    force: Force = False,
) -> None:
    """Check one conforming and one faulty output of a small int8 digit classifier."""
    from jaxref.api.checking import check
    from jaxref.api.examples import example
    from jaxref.api.files.sources import read_sources
    from jaxref.api.model import load
    from jaxref.tensors.io.outputs import write_report

    policy = validate_outputs([html], force, example("digits_int8.tosa").parent.glob("digits*"))
    model = load(example("digits_int8.tosa"))
    inputs = read_sources(model, [str(example("digits_int8.input.npy"))], ["image"], "input")
    with reserve_stdout(html):
        for device, file in _DEVICES:
            print_text(f"# The output of {device}")
            print_text(f"$ {_COMMAND} --actual data/{file}")
            actual = read_sources(model, [str(example(file))], ["logits"], "actual")
            report = check(model, inputs, actual)
            print_text(f"{report}\n")
        write_report(html, report.to_html(), policy)
        print_text(f"The same report with plots: {html}")
