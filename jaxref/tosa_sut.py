"""jaxref as a system under test: ``tosa_verif_run_tests -r -t SUITE -s jaxref.tosa_sut``."""

from tosa_tools.runner.tosa_test_runner import TosaTestRunner

from jaxref.api.model import Model
from jaxref.formats.tosa.results import Status, write_results

_RESULTS = {
    Status.VALID: TosaTestRunner.TosaGraphResult.TOSA_VALID,
    Status.UNPREDICTABLE: TosaTestRunner.TosaGraphResult.TOSA_UNPREDICTABLE,
    Status.ILLEGAL: TosaTestRunner.TosaGraphResult.TOSA_ERROR,
    Status.FAILED: TosaTestRunner.TosaGraphResult.OTHER_ERROR,
}


class TosaSUTRunner(TosaTestRunner):
    """Runs one test, and writes its outputs to the test's directory for Arm's runner to check."""

    def runTestGraph(self) -> tuple[int, str | None]:
        """Return the graph's status, and the error message if it produced no outputs."""
        level = "8k" if self.args.tosa_level == "EIGHTK" else "none"
        status, message = write_results(self.descFilePath, lambda file: Model(file).run(), level)
        return _RESULTS[status], message
