"""The work of the `prepare` stage: reading a corpus, encoding it and writing its token stores."""
