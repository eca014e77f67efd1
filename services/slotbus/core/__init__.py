"""The pure state machine: state and an event in, decisions and answers out.

Nothing here reads a clock, draws a random number or does I/O.
"""
