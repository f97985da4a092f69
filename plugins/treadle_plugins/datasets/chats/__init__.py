"""Chats and preference pairs: from rows to messages, to ids and masks, to packed sequences."""
