"""Not built yet."""


def cost_effectiveness() -> None:
    raise NotImplementedError


def icer() -> None:
    raise NotImplementedError


def nmb() -> None:
    raise NotImplementedError
