"""Users' files: tables and model functions."""
