"""Not built yet."""


def joint() -> None:
    raise NotImplementedError
