"""The run folder: its files, their writers and their readers."""
