"""Argument checks whose errors name the parameter and the value."""


def check_at_least(minimum: float, /, **arguments: float | None) -> None:
    """Raise `ValueError` if a keyword argument is less than `minimum`, or NaN. None is accepted."""
    for name, value in arguments.items():
        if value is not None and not value >= minimum:
            requirement = "non-negative" if minimum == 0 else f"at least {minimum}"
            raise ValueError(f"{name} must be {requirement}, got {value}")
