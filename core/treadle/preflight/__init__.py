"""Finds mistakes, and estimates costs, before any rank starts."""
