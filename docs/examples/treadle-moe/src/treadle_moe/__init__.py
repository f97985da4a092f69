"""A mixture of experts, a SQLite dataset and weight averaging for Treadle."""
