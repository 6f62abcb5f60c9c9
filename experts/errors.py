"""The two ways in which reweigh stops on purpose. Each message names the cause and the next step."""


class UsageError(ValueError):
    """The call, the config or a file is wrong. The command line exits with 2."""


class StateError(RuntimeError):
    """Stored state is damaged, missing or from a later release, and going on could lose or repeat work."""
