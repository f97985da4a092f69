"""How a rank starts quickly: what it does before it imports torch, its imports and its uploads."""
