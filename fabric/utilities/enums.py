"""Lightning's base of enums that compare with strings."""

from lightning_utilities.core.enums import StrEnum as LightningEnum

__all__ = ["LightningEnum"]
