def broker() -> None:
    raise NotImplementedError
