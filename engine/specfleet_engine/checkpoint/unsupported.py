"""The error for a sound checkpoint that the bundled engine does not implement."""

from specfleet_api.settings import StartupError


class UnsupportedModel(StartupError):
    """Refuses an architecture, or a format of weights, that vLLM may serve.

    It is not for a damaged file, a bad value or a wrong name, with which vLLM would fail too.
    """

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause}. `runtime: vLLM` may serve it"
