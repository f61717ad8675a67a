"""The sampler."""


class NativeSampler:
    def __init__(self, *arguments: object) -> None:
        raise NotImplementedError
