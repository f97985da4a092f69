"""`gpt3_126m_muon` at the rate that did best on 55 million tokens, for runs of about that size."""

from treadle_recipes import gpt3_126m_muon

recipe = gpt3_126m_muon.recipe.override("optimizer.lr=2e-3")
