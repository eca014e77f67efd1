"""What every Slotbus process needs: settings, errors, logs, signals and health."""
