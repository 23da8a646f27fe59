"""Studies on bagjax's public API."""
