"""The built-in drivers. Each is imported only when it is used."""
