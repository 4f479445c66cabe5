"""Not built yet."""


def mixed_source() -> None:
    raise NotImplementedError


def conditional_logit_source() -> None:
    raise NotImplementedError


def conditional_poisson_source() -> None:
    raise NotImplementedError
