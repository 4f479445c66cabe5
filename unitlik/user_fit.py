"""Not built yet."""


def fit() -> None:
    raise NotImplementedError
