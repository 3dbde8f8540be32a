"""This package holds what every part of the service uses: settings, the database, logs and errors."""
