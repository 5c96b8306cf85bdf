"""Other programs' ways in: an OpenAI-compatible server, and lmms-eval."""
