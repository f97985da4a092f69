"""What keeps the processes of a run together: collectives, signals and the watchdog."""
