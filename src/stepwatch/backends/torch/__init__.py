"""The torch backend, shared by every trainer that uses torch."""
