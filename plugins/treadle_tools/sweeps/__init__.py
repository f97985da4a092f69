"""`treadle sweep`: many ordinary runs, chosen from a space of settings and ranked."""
