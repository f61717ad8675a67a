"""The sampler."""


class TritonSampler:
    def __init__(self, *arguments: object) -> None:
        raise NotImplementedError
