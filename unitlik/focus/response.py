"""Not built yet."""


def difference() -> None:
    raise NotImplementedError


def prediction() -> None:
    raise NotImplementedError


def slope() -> None:
    raise NotImplementedError
