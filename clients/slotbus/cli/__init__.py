"""The `slotbus` command."""
