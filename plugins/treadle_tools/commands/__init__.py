"""One command a file. Each imports what is slow inside its function, so `--help` stays quick."""
