"""How a typed command reaches the daemon of --warm."""
