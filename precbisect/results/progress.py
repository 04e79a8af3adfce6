"""Progress lines that are more than steps."""


class WarningLine(str):
    """A progress line that must outlast the next step. To a user's callback it is a line like any other."""

    @classmethod
    def of(cls, warning: str) -> "WarningLine":
        return cls(f"Warning: {warning}")
