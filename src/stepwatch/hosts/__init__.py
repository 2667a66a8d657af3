"""Translations from each trainer to the engine. The only code that imports a trainer."""
