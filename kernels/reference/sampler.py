"""The sampler."""


class ReferenceSampler:
    def __init__(self, *arguments: object) -> None:
        raise NotImplementedError
