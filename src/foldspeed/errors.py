"""The errors that a user can mend. The command line prints them without a traceback."""

from os import PathLike


class FoldspeedError(Exception):
    """Something that the user can put right. The message says how."""


class InputError(FoldspeedError, ValueError):
    """A file that cannot be used: which, where in it, and the cure."""

    def __init__(self, file: str | PathLike[str], message: str, line: int | None = None) -> None:
        super().__init__(file, message, line)
        self.file, self.message, self.line = str(file), message, line

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}, line {self.line}"
        return f"{place}: {self.message}"


class SettingError(FoldspeedError, ValueError):
    """An argument or a flag with a value that cannot work."""


class BackendError(FoldspeedError, RuntimeError):
    """A backend that was asked for by name cannot run here."""
