"""One Alembic script for each revision of the database. Start with the latest, as the model for the next."""
