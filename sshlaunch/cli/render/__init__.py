"""What the commands draw on the terminal."""
