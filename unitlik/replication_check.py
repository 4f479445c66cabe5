"""Not built yet."""


def replication() -> None:
    raise NotImplementedError
