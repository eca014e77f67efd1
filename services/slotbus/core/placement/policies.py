"""The ways to rank the places that fit."""


def policy_names() -> list[str]:
    return ["least-waste", "first-fit", "best-fit", "spread", "fgd"]
