"""Finds a plan's mistakes before any rank starts."""
