"""One driver for each peer. They import no Slotbus, since Ray has a Python of its own."""
