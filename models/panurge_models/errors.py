"""The exception for mistakes that the user can correct."""


class InputError(Exception):
    """Invalid user input. The message names the key, parameter or file, its value, and how to correct it.

    Args:
        message: The text that is shown to the user.
        key: The dotted job key at fault, such as "model.encoder", if there is one.
    """

    def __init__(self, message: str, *, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key
