"""Runs filters, in three steps that are each cached.

1. `scanning`: workers put each document through the filters, and note what they say of it.
2. `verdicts`: one process takes those notes for the whole corpus, and finds the duplicates.
3. `together`: each part gets a twin that yields only what stays, to be encoded as any part is.

A document's notes follow from its text alone, and the verdicts from the notes in the order of the
corpus. So neither depends on the number of workers.
"""
