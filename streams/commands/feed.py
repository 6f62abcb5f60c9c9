def feed() -> None:
    raise NotImplementedError
