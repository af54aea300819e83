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


class InputErrors(FoldspeedError, ValueError):
    """Several faults in the input, so that the user can mend them all in one go."""

    def __init__(self, problems: list[InputError]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        more = [f"... and {len(self.problems) - 20} more."] if len(self.problems) > 20 else []
        return "\n".join([*map(str, self.problems[:20]), *more])


def raise_problems(problems: list[InputError], way_round: str = "") -> None:
    if problems and way_round:
        problems = [type(first := problems[0])(first.file, f"{first.message} {way_round}", first.line), *problems[1:]]
    if problems:
        raise problems[0] if len(problems) == 1 else InputErrors(problems)


def is_out_of_memory(error: Exception) -> bool:
    """Torch's allocators raise kinds of RuntimeError."""
    signs = "can't allocate memory", "out of memory", "Invalid buffer size"
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
