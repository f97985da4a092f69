"""Tests machines with real collectives, and explains failures from their logs."""
