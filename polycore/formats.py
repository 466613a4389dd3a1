"""The version of what users store: constructor arguments and learned values, never tables."""

FORMAT = 3


def check_format(version: int, stored: str) -> None:
    if version > FORMAT:
        raise ValueError(
            f"this {stored} was saved in format {version}, but this polycore reads formats up to "
            f"{FORMAT}; upgrade polycore"
        )
